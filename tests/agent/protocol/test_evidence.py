"""Code runs only when it was asked for, and a reply that did not finish is never complete."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from pydantic import BaseModel
from scripted import Fault, Reply, ScriptedModel, ScriptedServer, call

from sandbox.agent import ModelError, SandboxMiddleware, create_sandbox_agent, load_model
from sandbox.agent.events import run_turn

BLOCK = "```python\nopen('ran', 'w')\n```"
ILLUSTRATIONS = [f"Like so:\n{BLOCK}", f"{BLOCK}\nThat would empty the file."]


@pytest.fixture
def asker(any_box):
    def asker(server):
        agent = create_sandbox_agent(load_model("m", base_url=server.url), sandbox=any_box)
        return lambda: agent.invoke({"messages": "How?"})["messages"][-1].text

    yield asker
    assert not any_box.list_files()


def test_a_fault_that_mentions_tools_changes_nothing(asker):
    with ScriptedServer([*[Fault(500, "the tool runner crashed")] * 3, ILLUSTRATIONS[0]]) as server:
        ask = asker(server)
        with pytest.raises(ModelError, match="HTTP 500"):
            ask()
        assert ask() == ILLUSTRATIONS[0]
    assert all("tools" in request for request in server.requests)


@pytest.mark.parametrize("reply", [BLOCK, ILLUSTRATIONS[0]])
def test_a_failed_probe_changes_nothing(reply, asker):
    def then_the_probe_fails(messages):
        server.tools = "failing"
        return reply

    with ScriptedServer([then_the_probe_fails, Fault(400), "Hello."], tools="count") as server:
        ask = asker(server)
        assert ask() == reply
        assert ask() == "Hello."
    assert ["tools" in request for request in server.requests] == [True, False, True]


@pytest.mark.parametrize("reply", ILLUSTRATIONS)
def test_an_illustration_does_not_run_when_nothing_is_known_of_the_server(reply, asker):
    with ScriptedServer([reply] * 2) as server:
        ask = asker(server)
        assert [ask(), ask()] == [reply] * 2


def test_an_illustration_by_a_model_that_was_not_shown_its_tools_is_discarded(asker):
    with ScriptedServer([ILLUSTRATIONS[0], "Final Answer: so"], tools="drop") as server:
        assert asker(server)() == "so"


def test_a_model_that_only_writes_code_changes_no_other_conversation(asker):
    with ScriptedServer(["```python\n1\n```", "Final Answer: 1", ILLUSTRATIONS[0]]) as server:
        ask = asker(server)
        assert [ask(), ask()] == ["1", ILLUSTRATIONS[0]]
    assert ["tools" in request for request in server.requests] == [True, False, True]


def test_what_is_learned_of_a_fallback_model_is_not_held_against_the_first(any_box):
    with ScriptedServer([Fault(400), ILLUSTRATIONS[0]]) as server:
        fallback = ModelFallbackMiddleware(ScriptedModel(["Final Answer: one"], native=False))
        agent = create_sandbox_agent(
            load_model("m", base_url=server.url), sandbox=any_box, middleware=[fallback]
        )
        assert [agent.invoke({"messages": "?"})["messages"][-1].text for _ in "ab"] == [
            "one",
            ILLUSTRATIONS[0],
        ]


@pytest.mark.parametrize("finish", ["error", "insufficient_system_resource", "content_filter"])
def test_a_reply_that_ended_badly_is_not_complete_and_runs_nothing(finish, any_box):
    native = Reply(calls=[("python", {"code": "open('ran', 'w')"})], finish=finish)
    for protocol, first in ("native", native), ("text", Reply(BLOCK, finish=finish)):
        model = ScriptedModel([first, Reply("The total is 12", finish=finish)])
        *_, answer = run_turn(create_sandbox_agent(model, sandbox=any_box, protocol=protocol), "?")
        assert not answer.complete and answer.text.startswith("The total is 12\n\n[")
    plain = create_agent(
        ScriptedModel([native, Reply("12", finish=finish)]), middleware=[SandboxMiddleware(sandbox=any_box)]
    )
    assert plain.invoke({"messages": "?"})["messages"][-1].response_metadata["incomplete"] == "error"
    assert not any_box.list_files()


def test_a_reply_that_ended_badly_with_nothing_in_it_is_tried_once_more(ask):
    nothing = Reply("", finish="insufficient_system_resource")
    assert ask(ScriptedModel([nothing, call("python", code="1"), nothing, "1"]))[-1].text == "1"
    with pytest.raises(ModelError, match="insufficient_system_resource"):
        ask(ScriptedModel([nothing] * 2))


ADD = call("python", code="n += 1; n\n")
AS_JSON = '{"name": "python", "arguments": {"code": "n += 1; n"}}'
QUOTING = f"It is 1, from this call:\n\n{AS_JSON}"


@pytest.mark.parametrize(
    ("replies", "runs"),
    [
        ([ADD, f"It is 1. This is how:\n\n```json\n{AS_JSON}\n```\n\nThat added one."], 1),
        ([ADD, QUOTING], 1),
        ([ADD, "", QUOTING], 1),
        ([ADD, call("python", code="n"), QUOTING], 1),
        ([ADD, AS_JSON, "Done."], 2),
        ([f"First:\n{AS_JSON}", f"And again:\n{AS_JSON}", "Done."], 2),
        ([ADD, f"Once more.\n<tool_call>{AS_JSON}</tool_call>", "Done."], 2),
        ([ADD, f"Once more.\n```tool_call\n{AS_JSON}\n```", "Done."], 2),
        ([ADD, f"Once more.\nAction:\n```json\n{AS_JSON}\n```", "Done."], 2),
        ([ADD, f"Next:\n[{AS_JSON}]", "Done."], 2),
        ([ADD, f"I ran\n{AS_JSON}\nand now run\n{AS_JSON.replace('; n', '')}", "Done."], 2),
    ],
)
def test_an_answer_that_quotes_a_call_does_not_run_it_again(any_box, replies, runs):
    any_box.python("n = 0")
    agent = create_sandbox_agent(ScriptedModel(list(replies)), protocol="native", sandbox=any_box)
    assert agent.invoke({"messages": "Add one."})["messages"][-1].text == replies[-1]
    assert any_box.python("n").value == str(runs)


def test_a_quoted_call_is_no_structured_answer(any_box):
    class Winner(BaseModel):
        name: str

    any_box.python("n = 0")
    model = ScriptedModel([ADD, QUOTING, QUOTING, call("Winner", name="Italy")])
    agent = create_sandbox_agent(model, protocol="native", sandbox=any_box, response_format=Winner)
    assert agent.invoke({"messages": "Who won?"})["structured_response"] == Winner(name="Italy")
    assert any_box.python("n").value == "1"
