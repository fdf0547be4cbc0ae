"""The sandbox is always in the state that the messages tell of, or the model is told that it is gone."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from disks import damage_block, damage_heads
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from scripted import Reply, ScriptedModel, call
from support import eventually

from sandbox import Pool, Sandbox, SandboxError, Store, StoreFull
from sandbox.agent import SandboxMiddleware, create_sandbox_agent
from sandbox.agent.sessions.session import STATE_DIFFERS, STATE_GONE

THREAD = {"configurable": {"thread_id": "../ada"}}
SET = "x = [{0}]; open('f', 'w').write('{0}')"
LOOK = "print(x, open('f').read())"


def run_the_question(messages):
    if messages[-1].type == "tool":
        return "done"
    return Reply(
        calls=[("python", {"code": line}) for line in messages[-1].text.split("\n\n")[-1].splitlines()]
    )


class Worker:
    def __init__(self, *others, saver=None, **options):
        self.sandboxes, self.model = SandboxMiddleware(**options), ScriptedModel([run_the_question] * 99)
        self.saver = InMemorySaver() if saver is None else saver
        self.agent = create_agent(self.model, middleware=[self.sandboxes, *others], checkpointer=self.saver)

    def say(self, code, config=THREAD):
        return self.agent.invoke({"messages": code} if isinstance(code, str) else code, config)["messages"][
            -2
        ].text

    def here(self):
        return self.agent.get_state(THREAD).config


@pytest.fixture
def worker(any_backend):
    started = []

    def worker(*others, **options):
        source = {} if {"sandbox", "pool"} & set(options) else {"backend": any_backend}
        started.append(Worker(*others, **source | options))
        return started[-1]

    yield worker
    for each in started:
        each.sandboxes.close()


def test_a_branch_has_the_variables_and_files_of_its_checkpoint(worker, backend):
    chat = worker(backend=backend)
    chat.say(SET.format(1))
    one = chat.here()
    chat.say(SET.format(2))
    two = chat.here()
    assert [chat.say(LOOK, at) for at in (one, two, one)] == ["[1] 1", "[2] 2", "[1] 1"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_replay_from_any_checkpoint_runs_each_step_once(is_async, worker):
    chat = worker()
    chat.sandboxes.sandbox_for("../ada").python("x = []")
    chat.say("x.append(1)\nx.append(2)\nx")
    for snapshot in list(chat.agent.get_state_history(THREAD)):
        replay = chat.agent.ainvoke if is_async else chat.agent.invoke
        state = asyncio.run(replay(None, snapshot.config)) if is_async else replay(None, snapshot.config)
        assert state["messages"][-2].text == "[1, 2]", snapshot.next


def test_a_conversation_that_goes_on_keeps_every_object_and_a_restored_one_names_what_it_lacks(worker):
    chat = worker()
    chat.say("numbers = (n for n in range(9)); next(numbers)")
    earlier = chat.here()
    assert chat.say("next(numbers)") == "1"
    assert "without these variables: numbers" in chat.say("1", earlier)
    assert "without these variables: numbers" in chat.model.seen[-2][-1].text


def test_what_the_owner_puts_in_stays_through_turns_and_sleep(worker, backend):
    chat = worker(backend=backend, idle_timeout=0.5)
    chat.say("x = [1]")
    (box := chat.sandboxes.sandbox_for("../ada")).write_file("f", "put")
    assert eventually(lambda: box.closed)
    assert chat.say(LOOK) == "[1] put"
    box = chat.sandboxes.sandbox_for("../ada")
    assert eventually(lambda: box.closed)
    assert chat.sandboxes.sandbox_for("../ada").read_file("f") == b"put"
    assert STATE_GONE not in str(chat.model.seen)


def test_a_sleeping_conversation_leaves_its_place_in_the_pool_to_another(worker, any_backend):
    with Pool(1, most=1, backend=any_backend) as pool:
        chat = worker(pool=pool, idle_timeout=0.1)
        threads = [{"configurable": {"thread_id": name}} for name in "ab"]
        for number, thread in enumerate(threads):
            chat.say(SET.format(number), thread)
        assert [chat.say(LOOK, thread) for thread in threads] == ["[0] 0", "[1] 1"]


def test_a_worker_without_the_state_never_uses_an_older_one(worker):
    first = worker()
    second = worker(saver=first.saver)
    first.say("x = 1")
    assert second.say("x = 2").startswith(STATE_GONE)
    first.sandboxes.sandbox_for("../ada")
    result = first.say("x")
    assert result.startswith(STATE_GONE) and "NameError" in result


def test_files_put_in_for_a_conversation_whose_state_is_gone_stay(worker):
    first = worker()
    first.say("x = 1")
    second = worker(saver=first.saver)
    second.sandboxes.sandbox_for("../ada").write_file("f", "again")
    assert second.say("open('f').read()") == f"{STATE_GONE}\n'again'"


def test_a_conversation_moves_between_workers_also_in_a_pause(worker):
    first = worker(store="store")
    second = worker(HumanInTheLoopMiddleware({"python": True}), store="store", saver=first.saver)
    third = worker(HumanInTheLoopMiddleware({"python": True}), store="store", saver=first.saver)
    first.say(SET.format(1))
    second.agent.invoke({"messages": "x.append(2)"}, THREAD)
    third.say(Command(resume={"decisions": [{"type": "approve"}]}))
    assert first.say(LOOK) == "[1, 2] 1"
    assert not Path("ada").exists()


def test_agents_made_for_each_message_leave_one_sandbox_of_a_stored_conversation(worker):
    saver, boxes = InMemorySaver(), []
    for number in range(1, 4):
        chat = worker(store="store", saver=saver)
        assert chat.say("x = globals().get('x', 0) + 1; x") == str(number)
        boxes += [session.lease.box for session in chat.sandboxes._sessions._open.values()]
    assert [box.closed for box in boxes] == [True, True, False]


def test_two_workers_never_both_advance_a_conversation(worker):
    first = worker(store="store")
    second = worker(store="store", saver=first.saver)
    thinking, go_on = threading.Event(), threading.Event()

    def think(messages):
        thinking.set()
        go_on.wait(30)
        return call("python", code="x = [1]")

    first.model.script.insert(0, think)
    (running := threading.Thread(target=first.say, args=["slow"])).start()
    thinking.wait(30)
    with pytest.raises(SandboxError, match="Another worker"):
        second.say("x = [2]")
    go_on.set()
    running.join()
    assert second.say("x") == "[1]"


def test_a_stream_that_was_left_open_does_not_block_its_conversation(worker):
    chat = worker()
    chat.say("x = [0]")
    stream = chat.agent.stream({"messages": "x.append(1)"}, THREAD)
    assert any("model" in update for update in stream)
    assert chat.say("x") == "[0]"
    with pytest.raises(SandboxError, match="taken this conversation over"):
        list(stream)


async def test_a_step_whose_result_was_lost_is_taken_back(worker):
    chat = worker()
    await asyncio.to_thread(chat.say, "x = [0]")
    slow = "x.append(1); print('begun', flush=True); import time; time.sleep(25)"
    started = asyncio.Event()

    async def run():
        async for _ in chat.agent.astream({"messages": slow}, THREAD, stream_mode="custom"):
            started.set()

    task = asyncio.create_task(run())
    await started.wait()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    assert (await chat.agent.ainvoke({"messages": "x"}, THREAD))["messages"][-2].text == "[0]"


def test_the_state_is_saved_while_the_model_thinks(worker):
    chat, times = worker(store="store"), []

    def note_the_time(messages):
        times.append(time.monotonic())
        return "done"

    chat.model.script.insert(1, note_the_time)
    chat.say(
        "import time; slow = type('Slow', (), {'__reduce__': lambda _: (time.sleep(1.5), (int, ()))[1]})()"
    )
    assert time.monotonic() - times[0] > 0.5


def test_the_state_stays_when_other_middleware_removes_the_messages(worker):
    @before_model
    def forget(state, runtime):
        old = state["messages"][:-1] if state["messages"][-1].type == "human" else []
        return {"messages": [RemoveMessage(id=message.id) for message in old]}

    chat = worker(forget)
    chat.say("x = [1]")
    chat.say("x.append(2)")
    assert chat.say("x") == "[1, 2]"


def test_with_no_checkpointer_the_messages_that_are_given_decide(worker):
    chat = worker(saver=False)
    one = chat.agent.invoke({"messages": "x = [1]"}, THREAD)["messages"]
    chat.say("x.append(2)")
    assert chat.say("x") == "[1, 2]"
    assert chat.say({"messages": [*one, "x"]}) == "[1]"
    assert chat.say({"messages": [*one, "x"]}, {"configurable": {"thread_id": "bob"}}).startswith(STATE_GONE)


def test_the_callers_sandbox_is_not_rewound_and_the_model_is_told(worker, any_box):
    chat = worker(sandbox=any_box)
    chat.say("x = 1")
    earlier = chat.here()
    assert "sandcell" not in chat.say("x = 2; x")
    assert chat.say("x", earlier) == f"{STATE_DIFFERS}\n2"
    with pytest.raises(ValueError, match="store="):
        SandboxMiddleware(sandbox=any_box, store="store")


@pytest.mark.parametrize("shared", [True, False])
def test_agents_in_one_graph_do_not_undo_each_others_work(shared, any_backend):
    one = SandboxMiddleware(backend=any_backend)
    other = one if shared else SandboxMiddleware(backend=any_backend)
    scripts = {"a": ["x = [1]", "x"], "b": ["x = [2]", "x"]}
    graph = StateGraph(MessagesState)
    for (name, steps), sandboxes in zip(scripts.items(), (one, other), strict=True):
        model = ScriptedModel([reply for code in steps for reply in (call("python", code=code), "done")])
        graph.add_node(name, create_agent(model, middleware=[sandboxes]))
    team = graph.add_edge(START, "a").add_edge("a", "b").compile(checkpointer=InMemorySaver())
    team.invoke({"messages": "set"}, THREAD)
    results = [m.text for m in team.invoke({"messages": "look"}, THREAD)["messages"] if m.type == "tool"]
    assert results[2:] == (["[2]", "[2]"] if shared else ["[1]", "[2]"])


def test_closing_keeps_a_conversation_only_in_a_lasting_store_and_deleting_never(worker):
    for options, after_close in ({}, STATE_GONE), ({"store": "store"}, "1"):
        chat = worker(**options)
        chat.say("x = 1")
        chat.sandboxes.close()
        assert chat.say("x").startswith(after_close)
    chat.sandboxes.delete("../ada")
    assert not os.listdir("store/blocks") and chat.say("x").startswith(STATE_GONE)


def test_a_conversation_survives_a_kill_and_a_temporary_store_goes_at_exit(any_backend, tmp_path):
    program = f"""
import os, signal, sys
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted import ScriptedModel, call
from sandbox.agent import create_sandbox_agent
with SqliteSaver.from_conn_string("messages.db") as saver:
    model = ScriptedModel([call("python", code={SET.format(7)!r}), "done"])
    agent = create_sandbox_agent(model, backend={any_backend!r}, checkpointer=saver, store=sys.argv[1] or None)
    agent.invoke({{"messages": "go"}}, {{"configurable": {{"thread_id": sys.argv[1] or "other"}}}})
    print(any("store" in name for name in os.listdir(os.environ["TMPDIR"])), flush=True)
    if sys.argv[1]:
        model.script.append(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        agent.invoke({{"messages": "again"}}, {{"configurable": {{"thread_id": sys.argv[1]}}}})"""
    (temporary := tmp_path / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[2])}
    runs = [
        subprocess.run([sys.executable, "-c", program, store], env=environment, capture_output=True)
        for store in ("", "kept")
    ]
    assert [(run.returncode, run.stdout) for run in runs] == [(0, b"True\n"), (-9, b"False\n")]
    with SqliteSaver.from_conn_string("messages.db") as saver:
        model = ScriptedModel([call("python", code=LOOK), "done"])
        agent = create_sandbox_agent(model, backend=any_backend, checkpointer=saver, store="kept")
        assert (
            agent.invoke({"messages": "look"}, {"configurable": {"thread_id": "kept"}})["messages"][-2].text
            == "[7] 7"
        )


def test_what_the_owner_changes_reaches_another_worker_with_no_close(worker):
    first = worker(store="store")
    second = worker(store="store", saver=first.saver)
    first.say("x = [1]")
    (box := first.sandboxes.sandbox_for("../ada")).write_file("f", "put")
    assert second.say(f"x.append(2); {LOOK}") == "[1, 2] put"
    box.python("x.append(3)")  # on what the other worker left
    assert second.say(LOOK) == "[1, 2, 3] put"


def test_a_conversation_that_cannot_be_saved_stays_awake_until_it_can(worker):
    chat = worker(store=(store := Store("store", max_mb=1)), idle_timeout=0.1)
    chat.say("x = [1]")
    earlier = chat.here()
    chat.say("import os; x = [2]; ballast = os.urandom(2 << 20)")
    box, latest = chat.sandboxes.sandbox_for("../ada"), chat.here()
    time.sleep(0.5)
    for would_discard_it in chat.sandboxes.close, lambda: chat.say("x", earlier):
        with pytest.raises(StoreFull):
            would_discard_it()
    assert not box.closed and chat.say("x", latest) == "[2]"
    store.max_mb = 10
    assert eventually(lambda: box.closed) and chat.say("x, len(ballast)") == "([2], 2097152)"


def test_an_idle_sandbox_that_cannot_be_saved_whole_is_spared_while_there_is_room(worker, any_backend):
    with Pool(1, most=2, backend=any_backend) as pool:
        chat = worker(pool=pool, idle_timeout=0.1)
        chat.say("numbers = (n for n in range(9))")
        time.sleep(0.6)
        assert chat.say("next(numbers)") == "0"
        box = chat.sandboxes.sandbox_for("../ada")
        with pool.take():
            assert eventually(lambda: box.closed)
        assert "without these variables: numbers" in chat.say("1")


def test_the_longest_idle_of_too_many_spared_sandboxes_sleeps(worker, monkeypatch):
    monkeypatch.setattr("sandbox.agent.sessions.registry._MAX_KEPT_AWAKE", 1)
    chat, boxes = worker(idle_timeout=0.1), []
    for name in "ab":
        chat.say("numbers = (n for n in range(9))", {"configurable": {"thread_id": name}})
        boxes.append(chat.sandboxes.sandbox_for(name))
        time.sleep(0.4)
    assert eventually(lambda: any(box.closed for box in boxes)) and not all(box.closed for box in boxes)


def test_a_waking_that_fails_for_now_can_be_tried_again(worker, monkeypatch):
    def unreadable(store, name):
        raise OSError(24, "Too many open files")

    chat = worker(store="store")
    chat.say("x = 1")
    chat.sandboxes.close()
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="try again"):
        patch.setattr(Store, "read_block", unreadable)
        chat.say("x")
    assert chat.say("x") == "1"


@pytest.mark.parametrize("saver", [None, False])
def test_a_damaged_head_never_starts_a_conversation_empty_or_unsaid(worker, saver):
    chat = worker(store="store", saver=saver)
    chat.say("x = 1")
    chat.sandboxes.sandbox_for("../ada").write_file("f", "")
    chat.sandboxes.close()
    damage_heads("store")
    result = chat.say("x")
    assert result.startswith("1\n") and "damaged" in result


def test_a_damaged_state_is_told_and_the_live_one_can_be_had_again(worker):
    chat = worker(store="store")
    chat.say(SET.format(1))
    damaged = chat.here()
    chat.say(SET.format(2))
    latest = chat.here()
    damage_block("store", b"1")
    assert chat.say("'x' in globals()", damaged) == f"{STATE_GONE}\nFalse"
    assert chat.say(LOOK, latest) == "[2] 2"


def test_the_model_is_told_before_it_writes_that_a_kill_took_a_step(worker):
    first = worker(store=Store("store", max_mb=1))
    first.say("x = [1]")
    first.say("import os; x = os.urandom(2 << 20)")
    first.sandboxes.sandbox_for("../ada").close(save=False)
    second = worker(store="store", saver=first.saver)
    assert second.say("x").startswith("[1]\n")
    assert "What came after it is gone: python `import os; x = os" in second.model.seen[0][-1].text


async def test_the_event_loop_goes_on_while_a_run_waits_for_its_last_save(worker):
    chat, pauses = worker(), []
    slow = "import time; s = type('S', (), {'__reduce__': lambda _: (time.sleep(1.5), (int, ()))[1]})()"
    running = asyncio.create_task(chat.agent.ainvoke({"messages": slow}, THREAD))
    while not running.done():
        began = time.monotonic()
        await asyncio.sleep(0.01)
        pauses.append(time.monotonic() - began)
    assert running.result()["messages"][-1].text == "done" and max(pauses) < 1 < sum(pauses)


async def test_an_upload_during_a_step_that_is_then_cancelled_stays(worker):
    chat, started = worker(), asyncio.Event()
    await asyncio.to_thread(chat.say, "x = [0]")
    box = chat.sandboxes.sandbox_for("../ada")

    async def run():
        slow = "x.append(1); print(flush=True); import time; time.sleep(25)"
        async for _ in chat.agent.astream({"messages": slow}, THREAD, stream_mode="custom"):
            started.set()

    task = asyncio.create_task(run())
    await started.wait()
    upload = asyncio.create_task(asyncio.to_thread(box.write_file, "f", "put"))
    await asyncio.sleep(0.2)
    task.cancel()
    await asyncio.gather(task, upload, return_exceptions=True)
    result = (await chat.agent.ainvoke({"messages": LOOK}, THREAD))["messages"][-2].text
    assert result == "[0] put" or (result.startswith("[0, 1] put") and "still there" in result)


def test_the_model_is_told_of_a_loss_that_the_owner_saw_first(worker):
    chat = worker(store="store")
    chat.say("numbers = (n for n in range(9))")
    chat.sandboxes.close()
    assert "numbers" in chat.sandboxes.sandbox_for("../ada").shell("ls").observation
    assert "without these variables: numbers" in chat.say("1") and chat.say("1") == "1"


def test_a_handle_that_the_owner_kept_reads_what_another_worker_wrote(worker):
    first = worker(store="store")
    first.say(SET.format(1))
    box = first.sandboxes.sandbox_for("../ada")
    worker(store="store", saver=first.saver).say(SET.format(2))
    assert box.read_file("f") == b"2"


@pytest.mark.parametrize("owner_comes_first", [False, True])
def test_a_conversation_whose_latest_state_is_damaged_goes_on_from_the_one_before(worker, owner_comes_first):
    chat = worker(store="store")
    chat.say(SET.format(1))
    chat.say(SET.format(2))
    chat.sandboxes.close()
    damage_block("store", b"2")
    if owner_comes_first:
        chat.sandboxes.sandbox_for("../ada").write_file("upload", "")
    result = chat.say(f"import os; {LOOK}; os.path.exists('upload')")
    assert result.startswith(f"[1] 1\n{owner_comes_first}") and "damaged" in result


def test_a_named_sandbox_is_the_same_to_an_agent_when_it_is_opened_again(worker, any_backend):
    saver = InMemorySaver()
    for code in "x = 1; x", "x":
        with Sandbox(any_backend, name="ada", store="store") as box:
            assert worker(sandbox=box, saver=saver).say(code) == "1"
