import asyncio
import base64
import json
import subprocess
import sys
import time

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from scripted import Reply, ScriptedModel, call
from support import eventually

from sandbox import Pool
from sandbox.agent import PythonTool, SandboxMiddleware, TerminalTool
from sandbox.agent.sessions.session import STATE_GONE


def echo(messages):
    """Runs each of the question's lines as a call, and then says "done"."""
    if messages[-1].type == "tool":
        return "done"
    return Reply(
        calls=[("python", {"code": line}) for line in messages[-1].text.split("\n\n")[-1].splitlines()]
    )


class Chat:
    def __init__(self, sandboxes, *others, **model_fields):
        self.model = ScriptedModel([echo] * 40, **model_fields)
        self.agent = create_agent(self.model, middleware=[sandboxes, *others], checkpointer=InMemorySaver())

    def say(self, code, thread="one"):
        given = code if isinstance(code, Command) else {"messages": [("user", code)]}
        return self.agent.invoke(given, on(thread))["messages"]

    async def asay(self, code, thread="one"):
        return (await self.agent.ainvoke({"messages": [("user", code)]}, on(thread)))["messages"]


def on(thread):
    return {"configurable": {"thread_id": thread}}


@pytest.fixture
def sandboxes(any_backend):
    middleware = SandboxMiddleware(backend=any_backend)
    yield middleware
    middleware.close()


def test_a_thread_keeps_its_variables_and_files_and_shares_none(sandboxes):
    chat = Chat(sandboxes)
    chat.say("secret = 7; open('mine', 'w').close()", "ada")
    assert "NameError" in chat.say("secret", "bob")[-2].text
    assert chat.say("secret", "ada")[-2].text == "7"
    assert [list(sandboxes.sandbox_for(name).list_files()) for name in ("ada", "bob")] == [["mine"], []]


async def test_async_threads_run_side_by_side_each_in_its_own_sandbox(sandboxes):
    chat = Chat(sandboxes)
    await asyncio.gather(*(chat.asay(f"x = {n}", n) for n in range(3)))
    results = await asyncio.gather(*(chat.asay("x", n) for n in range(3)))
    assert [messages[-2].text for messages in results] == ["0", "1", "2"]


def test_a_run_with_no_thread_has_a_sandbox_of_its_own_that_is_closed_after_it(any_backend):
    # With room for one, the second run can only start if the first gave its sandbox up.
    with Pool(1, most=1, backend=any_backend) as pool:
        agent = create_agent(ScriptedModel([echo] * 4), middleware=[SandboxMiddleware(pool=pool)])
        assert agent.invoke({"messages": [("user", "x = 1\nx")]})["messages"][-2].text == "1"
        assert "NameError" in agent.invoke({"messages": [("user", "x")]})["messages"][-2].text


@pytest.mark.parametrize("is_async", [False, True])
def test_parallel_calls_run_in_the_order_written(is_async, sandboxes):
    chat, lines = Chat(sandboxes), "\n".join(["seen = []", *(f"seen.append({n})" for n in range(10)), "seen"])
    messages = asyncio.run(chat.asay(lines)) if is_async else chat.say(lines)
    assert messages[-2].text == str(list(range(10)))
    assert len(chat.model.seen) == 2


def test_state_survives_an_approval_pause_and_only_approved_calls_run(sandboxes):
    chat = Chat(sandboxes, HumanInTheLoopMiddleware({"python": True}))
    sandboxes.sandbox_for("one").python("x = [0]")
    chat.say("x.append(1)\nx.append(2)\nx.append(3)\nx")
    edit = {"type": "edit", "edited_action": {"name": "python", "args": {"code": "x.append(30)"}}}
    decisions = [{"type": "approve"}, {"type": "reject"}, edit, {"type": "approve"}]
    assert chat.say(Command(resume={"decisions": decisions}))[-2].text == "[0, 1, 30]"


def test_a_closed_sandbox_is_replaced_and_the_model_is_told_once(any_backend):
    sandboxes = SandboxMiddleware(backend=any_backend, idle_timeout=1)
    chat = Chat(sandboxes)
    box = sandboxes.sandbox_for("one")
    assert chat.say("import time; time.sleep(1.2); x = 1; x")[-2].text == "1"  # busy is not idle
    assert eventually(lambda: box.closed)
    sandboxes.close("one")  # asleep, it would be woken
    first, second = chat.say("x\n2")[-3:-1]
    assert STATE_GONE in chat.model.seen[-2][-1].text
    assert first.text.startswith(STATE_GONE) and "NameError" in first.text and second.text == "2"
    sandboxes.close()


def test_each_use_puts_sleep_off(any_backend):
    sandboxes = SandboxMiddleware(backend=any_backend, idle_timeout=0.8)
    box = sandboxes.sandbox_for("one")
    for _ in range(12):
        time.sleep(0.1)
        assert sandboxes.sandbox_for("one") is box
    assert eventually(lambda: box.closed)
    sandboxes.close()


def test_a_sandbox_that_the_caller_owns_is_never_closed(any_box):
    sandboxes = SandboxMiddleware(sandbox=any_box)
    create_agent(ScriptedModel([echo] * 2), middleware=[sandboxes]).invoke({"messages": [("user", "x = 1")]})
    sandboxes.close()
    assert any_box.python("x").value == "1"
    with pytest.raises(ValueError, match="only one of"):
        SandboxMiddleware(sandbox=any_box, files=["a.csv"])


def test_an_open_sandbox_does_not_hold_the_process_and_is_closed_at_exit(any_backend, tmp_path):
    script = (
        "import atexit; atexit.register(lambda: print(finalizer.alive))\n"
        "from sandbox.agent import SandboxMiddleware\n"
        f"sandboxes = SandboxMiddleware(backend={any_backend!r})\n"
        "finalizer = sandboxes.sandbox_for(1).core.connection._finalizer"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "False\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_output_is_live_on_the_custom_stream(is_async, sandboxes):
    agent, given = Chat(sandboxes).agent, ({"messages": [("user", "print('tick')")]}, on("one"))

    async def collect():
        return [event async for event in agent.astream(*given, stream_mode="custom")]

    events = asyncio.run(collect()) if is_async else list(agent.stream(*given, stream_mode="custom"))
    assert "".join(event["text"] for event in events) == "tick\n"
    assert {(event["type"], event["tool"]) for event in events} == {("sandbox_output", "python")}


def test_files_are_artifacts_that_survive_the_checkpointer(sandboxes):
    chat = Chat(sandboxes)
    chat.say("open('out.txt', 'w').close(); 1 / 0")
    result = chat.agent.get_state(on("one")).values["messages"][-2]
    assert json.loads(json.dumps(result.artifact))["files"] == ["out.txt"]
    assert result.status == "error"


@pytest.mark.parametrize("can_see", [True, False])
def test_a_figure_is_shown_only_to_a_model_that_can_see(can_see, sandboxes):
    picture = b"\x89PNG\r\n\x1a\n"
    draw = call("python", code=f"with open('chart.png', 'wb') as file: file.write({picture!r})")
    model = ScriptedModel([draw, "drawn"], profile={"image_inputs": can_see})
    create_agent(model, middleware=[sandboxes]).invoke({"messages": [("user", "draw")]})
    images = [
        block["base64"] for m in model.seen[1] for block in m.content_blocks if block["type"] == "image"
    ]
    assert images == [base64.b64encode(picture).decode()] * can_see


def test_a_plain_agent_neither_runs_a_cut_off_call_nor_ends_at_a_malformed_one(sandboxes):
    cut = Reply(calls=[("python", {"code": "open('ran', 'w')"})], finish="length")
    model = ScriptedModel([cut, Reply(calls=[("python", "{oops")]), "done"])
    messages = create_agent(model, middleware=[sandboxes]).invoke({"messages": [("user", "go")]}, on(1))[
        "messages"
    ]
    assert "cut off" in messages[2].text and "JSON" in messages[4].text and messages[5].text == "done"
    assert not sandboxes.sandbox_for(1).list_files()


async def test_the_tools_work_outside_an_agent(any_box):
    assert PythonTool(sandbox=any_box).invoke("6 * 7") == "42"
    assert await TerminalTool(sandbox=any_box).ainvoke({"command": "echo hi"}) == "hi"
