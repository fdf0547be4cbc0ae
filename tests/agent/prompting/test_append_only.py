"""Each request that reaches a server extends the one before."""

import contextlib
import itertools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from langchain.agents.middleware import before_model
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from scripted import Fault, Reply, ScriptedModel, ScriptedServer, call
from wires import SIGNATURE, Say, WireServer

from sandbox import Sandbox
from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.events import run_turn
from sandbox.agent.prompting import briefing
from sandbox.agent.prompting.messages import rewritten

THREAD = {"configurable": {"thread_id": "one"}}


def assert_each_extends_the_last(requests, key="messages"):
    for before, after in itertools.pairwise(requests):
        assert len(after[key]) > len(before[key])
        assert json.dumps(after[key][: len(before[key])]) == json.dumps(before[key])
        for fixed in "tools", "system", "systemInstruction":
            assert after.get(fixed) == before.get(fixed)


def draw(mark):
    return f"open('chart.png', 'wb').write(b'\\x89PNG{mark}')"


@pytest.mark.parametrize("protocol", ["native", "text"])
@pytest.mark.parametrize("kept_by", ["checkpointer", "run_turn", "the caller"])
def test_a_long_conversation_only_grows(protocol, kept_by, any_backend, monkeypatch):
    def python(code):
        return call("python", code=code) if protocol == "native" else f"```python\n{code}\n```"

    turns = {
        "画一张图": [python(draw(1)), python(draw(2)), "好了"],
        "repeat": [python("1"), python("1"), python("nope"), python("nope"), python("2")],
        "garble": [
            "",
            Reply(calls=[("python", "{oops")]),
            call("pyhton", code="1"),
            Reply("So", finish="length"),
        ],
        "fail at once": [Fault(400)],
        "fail later": [python("open('new.csv', 'w').write('a,b')"), Fault(400)],
        "tomorrow": [Reply("Yes.", reasoning="Let me think.")],
        "last": [python("3"), "Done."],
    }
    Path("data").mkdir()
    Path("data/.env").write_text("KEY=canary")
    Path("data/sales.csv").write_text("city,sold\nOslo,4\n")
    saver, messages = InMemorySaver(), []
    monkeypatch.setattr(briefing, "today", lambda: "Today is one day.")
    with ScriptedServer() as server, Sandbox(any_backend, files="data") as box:
        for question, script in turns.items():
            if question == "tomorrow":
                monkeypatch.setattr(briefing, "today", lambda: "Today is another day.")
            server.script += script
            agent = create_sandbox_agent(  # a new one each time: nothing may rest on its memory
                load_model("m", base_url=server.url),
                sandbox=box,
                protocol=protocol,
                max_steps=4,
                show_figures=True,
                checkpointer=None if kept_by == "the caller" else saver,
            )
            with pytest.raises(ModelError) if "fail" in question else contextlib.nullcontext():
                if kept_by == "run_turn":
                    list(run_turn(agent, question, "one"))
                elif kept_by == "checkpointer":
                    agent.invoke({"messages": question}, THREAD)
                else:
                    for state in agent.stream({"messages": [*messages, question]}, stream_mode="values"):
                        messages = state["messages"]
            assert not server.script
    assert_each_extends_the_last(server.requests)
    last = json.dumps(server.requests[-1]["messages"], ensure_ascii=False)
    for told, times in {
        "Today is one day.": 1,
        "Today is another day.": 1,
        "data:image/png": 2,
        "You repeated": 2,
        "No steps are left": 1,
        "Let me think.": 1,
        "data/.env": 3,  # with each new list of files
        "canary": 0,
    }.items():
        assert last.count(told) == times, told
    messages = messages or agent.get_state(THREAD).values["messages"]
    assert [message.text for message in messages if message.type == "human"] == list(turns)
    assert messages[-1].text == "Done."


def test_another_process_goes_on_where_this_one_stopped(any_backend):
    with ScriptedServer(
        ["```python\nx = 1\n```", "Final Answer: set", "Final Answer: ok"], tools="reject"
    ) as server:
        Path("a.csv").write_text("n\n1\n")
        agent = create_sandbox_agent(load_model("m", base_url=server.url), backend=any_backend, files="a.csv")
        saved = InMemorySaver().serde.dumps_typed(agent.invoke({"messages": "first"})["messages"])
        program = f"""
import pickle, sys
from langgraph.checkpoint.memory import InMemorySaver
from sandbox.agent import create_sandbox_agent, load_model
messages = InMemorySaver().serde.loads_typed(pickle.load(sys.stdin.buffer))
agent = create_sandbox_agent(load_model("m", base_url={server.url!r}), backend={any_backend!r})
agent.invoke({{"messages": [*messages, "second"]}})"""
        subprocess.run([sys.executable, "-c", program], input=pickle.dumps(saved), check=True)
    assert_each_extends_the_last(server.requests[1:])
    news = server.requests[-1]["messages"][-1]["content"]
    assert "new sandbox" in news and "now empty" in news


@pytest.mark.parametrize("protocol", ["native", "text"])
@pytest.mark.parametrize(
    ("name", "key"), [("anthropic:claude", "messages"), ("google_genai:gemini-3-pro", "contents")]
)
def test_signed_reasoning_survives_every_correction(name, key, protocol, any_box):
    written = '<tool_call>{"name": "python", "arguments": {"code": "1"}}</tool_call>'
    script = [
        Say(f"Thought: so\n{written}", thought="one"),
        Say("<tool_call>{oops", thought="two"),
        Say(code="3", thought="three") if protocol == "native" else Say(written, thought="three"),
        Say("Final Answer: yes", thought="four"),
        Say("bye"),
    ]
    with WireServer(script) as server:
        model = load_model(name, base_url=server.url, api_key="key")
        agent = create_sandbox_agent(
            model, sandbox=any_box, protocol=protocol, max_steps=2, checkpointer=InMemorySaver()
        )
        for question in "abc":
            agent.invoke({"messages": question}, THREAD)
    # Google's package marks an unsigned call, as Gemini asks, but only in the turn that is under way.
    mark = ', "thoughtSignature": "skip_thought_signature_validator"'
    assert_each_extends_the_last(json.loads(json.dumps(server.requests).replace(mark, "")), key)
    last = json.dumps(server.requests[-1][key])
    if "anthropic" in name:
        assert last.count(SIGNATURE) == 4 and last.count('"tool_use"') == last.count('"tool_result"')
    else:
        assert last.count(SIGNATURE) >= 2


def test_a_call_that_is_taken_back_leaves_the_content_too():
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    reply = AIMessage([thinking, {"type": "tool_use", "id": "a", "name": "python", "input": {}}])
    assert rewritten(reply, [], "Stopped.").content == [thinking, {"type": "text", "text": "Stopped."}]


def test_a_question_that_is_put_to_another_sandbox_is_briefed_anew(any_box, any_backend):
    any_box.write_file("old.txt", "")
    model = ScriptedModel(["ok", "ok"])
    question = create_sandbox_agent(model, sandbox=any_box).invoke({"messages": "list"})["messages"][0]
    create_sandbox_agent(model, backend=any_backend).invoke({"messages": [question]})
    assert ["old.txt" in seen[-1].text for seen in model.seen] == [True, False]


def test_a_message_that_middleware_adds_does_not_close_the_question(ask):
    @before_model
    def remind(state, runtime):
        return {"messages": [("user", "Be brief.")]} if len(state["messages"]) == 1 else None

    model = ScriptedModel([call("python", code="1"), "1"])
    ask(model, middleware=[remind])
    assert [message.type for message in model.seen[1]] == ["system", "human", "human", "ai", "tool"]
    assert [m.text for m in model.seen[1][:3]] == [m.text for m in model.seen[0]]
