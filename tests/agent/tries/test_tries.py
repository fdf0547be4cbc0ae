"""Several tries at a question, with scripted models and real sandboxes."""

import asyncio
import json
import threading

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model, wrap_tool_call
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from listeners import WebServer, without_proxies
from pydantic import BaseModel
from scripted import Reply, ScriptedModel, call
from serving import Served
from support import eventually

from sandbox import Limits, Policy, Pool, Sandbox
from sandbox.agent import ModelError, create_sandbox_agent
from sandbox.agent.events import Answer, Call, Step, Text, Try, run_turn
from sandbox.agent.sessions.registry import current_session

THREAD = {"configurable": {"thread_id": "ada"}}
PREPARE = "seen = []; numbers = (n for n in range(9))"  # no save can keep a generator
LOOK = "import os; print(seen, next(numbers), sorted(os.listdir()))"


def step(code):
    return call("python", code=code)


def in_text(code):
    return f"```python\n{code}\n```"


def a_try(name, answer, step=step):
    """A try that prints what it finds, and then changes a variable and the files."""
    return [step(f"{LOOK}; seen.append({name!r}); open({name!r}, 'w').write('by try {name}')"), answer]


def second_wins(step=step):
    answers = {"a": "5", "b": "There are 4.", "c": "four", "d": "4.0"}
    return [reply for name, answer in answers.items() for reply in a_try(name, answer, step)]


def outcome(state):
    tries = state["messages"][-1].response_metadata["tries"]
    return tries["ran"], tries["agreed"], tries["chosen"], tries["stopped"]


def texts(state):
    return [message.text.partition("\n")[0] for message in state["messages"]]


@pytest.fixture
def prepared(any_box):
    any_box.python(PREPARE)
    return any_box


def test_the_winner_comes_back_exactly_and_the_others_leave_nothing(box):
    box.python(PREPARE)
    model = ScriptedModel(second_wins())
    state = create_sandbox_agent(model, sandbox=box, tries=5).invoke({"messages": "How many?"})
    assert outcome(state) == (4, 3, 2, "settled")
    assert texts(state) == ["How many?", "", "[] 0 []", "There are 4."]
    assert all(request == model.seen[0] for request in model.seen[::2])
    assert [request[-1].text.partition("\n")[0] for request in model.seen[1::2]] == ["[] 0 []"] * 4
    assert {len(request) for request in model.seen[1::2]} == {4}
    assert box.python(LOOK).stdout == "['b'] 1 ['b']\n"
    assert box.take_written() == ["b"]


@pytest.mark.parametrize(("protocol", "is_async"), [("text", False), ("native", True)])
def test_a_stored_conversation_goes_on_from_the_winner(any_backend, tmp_path, protocol, is_async):
    write = in_text if protocol == "text" else step
    script = [write(PREPARE), "Ready.", write(PREPARE), "Ready.", *second_wins(write)]
    model = ScriptedModel([*script, write(LOOK), "Done.", "Done."])
    agent = create_sandbox_agent(
        model, backend=any_backend, tries=5, protocol=protocol, checkpointer=InMemorySaver(), store=tmp_path
    )

    def ask(question):
        given = {"messages": question}, THREAD
        return asyncio.run(agent.ainvoke(*given)) if is_async else agent.invoke(*given)

    assert outcome(ask("Prepare.")) == (2, 2, 1, "settled")
    assert outcome(ask("How many?")) == (4, 3, 2, "settled")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [name for name in "abcd" if f"by try {name}".encode() in stored] == ["b"]
    latest = repr(agent.get_state(THREAD).values)
    assert [name for name in "abcd" if f"by try {name}" in latest] == ["b"]
    assert texts(ask("Look."))[-2:] == ["['b'] 1 ['b']", "Done."]


def test_a_pool_gets_its_sandbox_back(any_backend):
    with Pool(1, backend=any_backend) as pool:
        model = ScriptedModel([step("print(1)"), "1", step("print(2)"), "2", "2"] * 2)
        agent = create_sandbox_agent(model, pool=pool, tries=3)
        for _ in range(2):
            assert outcome(agent.invoke({"messages": "Which?"})) == (3, 2, 2, "limit")


def ask(box, script, question="How many?", tries=5, **options):
    agent = create_sandbox_agent(ScriptedModel(script), sandbox=box, tries=tries, **options)
    return agent.invoke({"messages": question})


def failure(messages):
    raise ConnectionError("down")


@pytest.mark.parametrize("tries", [0, 21, 2.0, "3", None])
def test_a_bad_number_of_tries_is_refused(tries):
    with pytest.raises(ValueError, match="tries must be a whole number from 1 to 20"):
        create_sandbox_agent(ScriptedModel(), tries=tries)


def test_the_first_try_is_asked_as_if_alone_and_the_others_start_as_it_did(any_box):
    alone, model = ScriptedModel(["5"]), ScriptedModel(["5", step("1"), "4", "4"])
    state = create_sandbox_agent(alone, sandbox=any_box).invoke({"messages": "How many?"})
    assert "tries" not in state["messages"][-1].response_metadata
    assert not any_box.core.connection.has_had_marks
    state = create_sandbox_agent(model, sandbox=any_box, tries=3).invoke({"messages": "How many?"})
    first, *later = [[message.text for message in request[:2]] for request in model.seen]
    assert first == [message.text for message in alone.seen[0]]
    assert later == [first] * 3
    assert outcome(state) == (3, 2, 2, "limit")


def test_a_try_with_no_answer_has_no_vote_and_each_has_its_own_steps(any_box):
    endless, cut_off = [step("1"), step("2")], Reply("It is", finish="length")
    state = ask(any_box, [*endless, step("3"), "3", cut_off, "4", *endless], max_steps=1)
    assert outcome(state) == (5, 1, 2, "limit") and texts(state) == ["How many?", "", "3", "3"]
    state = ask(any_box, [*endless, cut_off], max_steps=1, tries=2)
    assert outcome(state) == (2, 0, 1, "limit")
    assert state["messages"][-1].response_metadata["incomplete"] == "step_limit"


def test_the_tries_stop_when_most_have_no_answer(any_box):
    endless = [step("1"), step("2")]
    assert outcome(ask(any_box, endless * 5, max_steps=1)) == (2, 0, 1, "unanswered")
    state = ask(any_box, [step("3"), "3", *endless * 8], max_steps=1, tries=9)
    assert outcome(state) == (4, 1, 1, "unanswered") and texts(state)[-1] == "3"


def test_a_models_error_does_not_lose_an_earlier_answer(prepared):
    state = ask(prepared, [*a_try("a", "5"), *a_try("b", failure)])
    assert outcome(state) == (2, 1, 1, "model_error") and texts(state)[2:] == ["[] 0 []", "5"]
    assert prepared.python(LOOK).stdout == "['a'] 1 ['a']\n"
    with pytest.raises(ModelError):
        ask(prepared, [failure])


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_structured_answers_are_compared_as_data(any_box, protocol):
    class Best(BaseModel):
        month: str
        sold: int

    answers = [{"month": "May", "sold": 5}, {"month": "May", "sold": 4}, {"sold": 4.0, "month": "May"}]
    script = [call("Best", **each) if protocol == "native" else json.dumps(each) for each in answers]
    state = ask(any_box, script, tries=3, response_format=Best, protocol=protocol)
    assert outcome(state) == (3, 2, 2, "limit")
    assert state["structured_response"] == Best(month="May", sold=4)
    assert json.loads(state["messages"][-1].text) == answers[1]


def test_langchains_cache_does_not_make_the_tries_alike(any_box):
    model = ScriptedModel(["1", "2", "3"], cache=InMemoryCache())
    state = create_sandbox_agent(model, sandbox=any_box, tries=3).invoke({"messages": "Which?"})
    assert outcome(state) == (3, 1, 1, "limit")


def test_no_stream_has_a_losing_answer(prepared):
    script = [*a_try("a", "Wrong."), *a_try("b", "Right."), *a_try("c", "Right!")]
    agent = create_sandbox_agent(ScriptedModel(script * 2), sandbox=prepared, tries=3)
    with prepared.checkpoint() as start:
        streamed = list(agent.stream({"messages": "Which?"}, stream_mode=["messages", "updates", "values"]))
        prepared.rewind(start)
    assert "Wrong" not in repr(streamed) and "Right!" not in repr(streamed)
    replies = [data[0] for mode, data in streamed if mode == "messages" and isinstance(data[0], AIMessage)]
    assert "".join(reply.text for reply in replies) == "Right."

    events = [e for e in run_turn(agent, "Which?") if isinstance(e, Try | Text | Call | Step | Answer)]
    assert list(map(type, events)) == [Call, Step, Try, Call, Step, Try, Call, Step, Answer]
    assert events[2] == Try(2, 3) and (events[-1].text, events[-1].tries["agreed"]) == ("Right.", 2)


# What cannot be undone


@pytest.mark.parametrize("means", ["function", "tool", "network", "yes", "no"])
def test_a_try_that_does_what_cannot_be_undone_is_the_one_that_goes_on(any_backend, means):
    acts = []

    def send() -> str:
        """Sends it."""
        acts.append("sent")
        return "sent"

    def approve(request):
        acts.append("asked")
        return means == "yes"

    with without_proxies(), WebServer() as web:
        host = f"localhost:{web.port}"
        act = {
            "function": step("send()"),
            "tool": call("send"),
            "network": step(f"import urllib.request as u; u.urlopen('http://{host}/table.csv').read()"),
        }.get(means, call("terminal", command="ls"))
        options = {"functions": [send], "network": [host], "policy": Policy(ask=["ls"]), "approve": approve}
        with Sandbox(any_backend, **options) as box:
            assert outcome(ask(box, [act, "1"], tools=[send])) == (1, 1, 1, "irreversible")
            state = ask(box, [step("x = 1"), "1", step("x = 2"), act, "2"], tools=[send])
            assert outcome(state) == (2, 1, 2, "irreversible") and box.python("x").value == "2"
            with pytest.raises(ModelError):  # the earlier answer would hide the act
                ask(box, ["1", act, failure], tools=[send])
        assert len(acts) + len(web.requests) == 3


def test_a_try_that_is_paused_for_a_review_goes_on_alone(any_backend):
    script = [step("x = 1"), "1", step("x = 2"), call("terminal", command="echo a"), step("print(x)"), "2"]
    review = HumanInTheLoopMiddleware({"terminal": True})
    agent = create_sandbox_agent(
        ScriptedModel(script), backend=any_backend, tries=5, middleware=[review], checkpointer=InMemorySaver()
    )
    assert "__interrupt__" in agent.invoke({"messages": "Which?"}, THREAD)
    state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert outcome(state) == (2, 1, 2, "paused") and texts(state)[-4:] == ["a", "", "2", "2"]
    assert "x = 1" not in repr(state)


@pytest.mark.parametrize(
    ("start", "is_alive"),
    [
        ("import threading, time; t = threading.Thread(target=time.sleep, args=[60]); t.start()", "t.is_alive()"),
        ("import subprocess; ps = [subprocess.Popen(['sleep', '60'])]", "ps[0].poll() is None"),
        ("import os; os.system('sleep 60 & echo $! > pid')", "not os.kill(int(open('pid').read()), 0)"),
        ("import signal; signal.alarm(600)", "signal.alarm(0) > 0"),
        (
            "import asyncio; task = asyncio.create_task(asyncio.sleep(60)); await asyncio.sleep(0)",
            "await asyncio.sleep(0) or task in asyncio.all_tasks()",
        ),
        (None, None),
    ],
    ids=["thread", "process", "orphan", "timer", "task", "job"],
)  # fmt: skip
def test_no_rewind_ends_what_was_running(any_backend, start, is_alive):
    with Sandbox(any_backend, policy=Policy(["*"])) as box:
        running = box.python(start) if start else box.start("sleep 60")
        assert outcome(ask(box, [step("1"), "1"])) == (1, 1, 1, "busy")
        assert box.python(is_alive).value == "True" if start else running.poll() is None


def test_a_librarys_idle_workers_do_not_end_the_tries(any_box):
    any_box.python("import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(int).result()")
    assert outcome(ask(any_box, [step("1"), "1", step("1"), "1"])) == (2, 2, 1, "settled")


def test_no_rewind_undoes_another_users_change(any_box):
    def meanwhile(messages):
        any_box.write_file("theirs", "kept")
        return "2"

    assert outcome(ask(any_box, [step("1"), "1", step("2"), meanwhile])) == (2, 1, 2, "changed")
    assert any_box.read_file("theirs") == b"kept"


@pytest.mark.parametrize("during", ["reply", "calls"])
def test_another_users_change_does_not_pass_for_one_of_a_replys_calls(any_box, during):
    @wrap_tool_call
    def answer_or_write(request, handler):
        if request.tool_call["args"]["code"] == "answered":
            return ToolMessage("1", tool_call_id=request.tool_call["id"])
        if request.tool_call["args"]["code"] == "1":
            any_box.write_file("theirs", "kept")
        return handler(request)

    def write_then_call(messages):
        any_box.write_file("theirs", "kept")
        return step("answered")

    several = Reply(calls=[("python", {"code": code}) for code in ("1", "2", "3")], finish="tool_calls")
    script = ["1", write_then_call if during == "reply" else several, "2", "1"]
    assert outcome(ask(any_box, script, tries=3, middleware=[answer_or_write])) == (2, 1, 2, "changed")
    assert any_box.read_file("theirs") == b"kept"


def test_with_no_room_for_a_checkpoint_there_is_one_try(any_backend):
    with Sandbox(any_backend, limits=Limits(disk_mb=8)) as box:
        box.write_file("large", b"x" * (5 << 20))
        assert outcome(ask(box, [step("1"), "1"])) == (1, 1, 1, "no_checkpoint")


# Interruptions


@pytest.mark.parametrize("during", ["reply", "step"])
def test_a_stop_within_a_later_try_leaves_the_sandbox_as_the_messages_say(any_backend, during):
    is_over = threading.Event()
    slow = step("seen.append('b'); print('on', flush=True); import time; time.sleep(60)")
    second = slow if during == "step" else lambda messages: is_over.wait(60) and "late"
    model = ScriptedModel([step(PREPARE), "Ready.", step(PREPARE), "Ready.", *a_try("a", "5"), second])
    agent = create_sandbox_agent(model, backend=any_backend, tries=2, checkpointer=InMemorySaver())
    list(run_turn(agent, "Prepare.", "ada"))
    events = run_turn(agent, "How many?", "ada")
    next(event for event in events if isinstance(event, Try))
    if during == "step":
        next(event for event in events if getattr(event, "text", "").startswith("on"))
    eventually(lambda: not model.script)
    events.close()
    is_over.set()
    model.script += [step("print(seen)"), "Done.", "Done."]
    state = agent.invoke({"messages": "Look."}, THREAD)
    has_first_try = "by try a" in repr(state)
    assert has_first_try == (during == "reply")
    assert ("'a'" in texts(state)[-2]) == has_first_try and outcome(state) == (2, 2, 1, "limit")


def test_a_cancelled_task_frees_its_marks_and_returns_to_its_messages(prepared):
    async def cancel_between_tries():
        is_over = threading.Event()
        model = ScriptedModel([*a_try("a", "5"), lambda messages: is_over.wait(60) and "late"])
        agent = create_sandbox_agent(model, sandbox=prepared, tries=2)
        task = asyncio.create_task(agent.ainvoke({"messages": "How many?"}))
        await asyncio.to_thread(eventually, lambda: not model.script)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        is_over.set()

    asyncio.run(cancel_between_tries())
    assert prepared.python(LOOK).stdout == "['a'] 1 ['a']\n"
    assert len([prepared.checkpoint() for _ in range(32)]) == 32


def test_a_sleep_within_a_later_try_lets_that_try_go_on(any_backend):
    script = [step("x = 1"), "1", step("x = 2"), step("print(x)"), "2"]
    model = ScriptedModel(script)

    @before_model
    def dawdle(state, runtime):
        if len(model.script) == 2:
            eventually(lambda: boxes[0].closed)

    boxes = []
    model.script[0] = lambda messages: boxes.append(current_session().lease.box) or script[0]
    agent = create_sandbox_agent(
        model, backend=any_backend, tries=5, middleware=[dawdle], checkpointer=InMemorySaver(), idle_timeout=1
    )
    state = agent.invoke({"messages": "Which?"}, THREAD)
    assert outcome(state) == (2, 1, 2, "changed") and texts(state)[-2:] == ["2", "2"]


def test_another_worker_goes_on_from_a_checkpoint_between_two_tries(any_backend, tmp_path):
    def die(messages):
        raise KeyboardInterrupt

    def worker(*script):
        options = {"backend": any_backend, "checkpointer": saver, "store": tmp_path}
        return create_sandbox_agent(ScriptedModel(script), tries=5, **options)

    saver = InMemorySaver()
    with pytest.raises(KeyboardInterrupt):
        worker(step("x = 1"), "1", die).invoke({"messages": "Which?"}, THREAD)
    state = worker(step("print(x)"), "1").invoke(None, THREAD)
    assert outcome(state) == (1, 1, 1, "paused") and texts(state)[-2:] == ["1", "1"]


def test_a_sandbox_that_dies_in_a_later_try_ends_the_tries(any_box):
    def kill(messages):
        any_box.core.connection.channel.close()
        return step("print(2)")

    assert outcome(ask(any_box, [step("1"), "1", kill, "2"])) == (2, 1, 2, "changed")


def test_a_server_with_a_network_of_its_own_gives_one_try_to_a_question_with_steps(any_backend):
    with (
        Served("--backend", any_backend, "--net", "localhost:9") as server,
        Sandbox(url=server.url, token=server.token, network=["localhost:9"]) as box,
    ):
        assert outcome(ask(box, [step("1"), "1"])) == (1, 1, 1, "irreversible")
        assert outcome(ask(box, ["1", "1"])) == (2, 2, 1, "settled")


def test_a_session_that_other_clients_can_change_is_never_rewound(server):
    with Sandbox(url=server.url, token=server.token, name="shared-by-tries") as box:
        assert outcome(ask(box, [step("1"), "1"])) == (1, 1, 1, "changed")
        box.delete()
