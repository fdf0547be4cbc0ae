import json

import pytest
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel
from scripted import Reply, ScriptedModel, ScriptedServer, call

from sandbox.agent import create_sandbox_agent, load_model
from sandbox.agent.events import Answer, Step, run_turn

THREAD = {"configurable": {"thread_id": "one"}}
TOTAL = '{"name": "Oslo", "total": 42}'


class Sales(BaseModel):
    """The best city."""

    name: str
    total: int


class Unknown(BaseModel):
    why: str


@pytest.fixture
def answer(any_box):
    def answer(script, response_format=Sales, **options):
        with ScriptedServer(script) as server:
            model = load_model("m", base_url=server.url)
            agent = create_sandbox_agent(model, sandbox=any_box, response_format=response_format, **options)
            state = agent.invoke({"messages": "Which?"})
        assert not server.script
        answer.requests = server.requests
        return state

    return answer


@pytest.mark.parametrize(
    ("protocol", "last"),
    [
        ("native", call("Sales", name="Oslo", total=42)),
        ("native", TOTAL),
        ("text", f"Final Answer: {TOTAL}"),
        ("text", f"Final Answer:\n```json\n{TOTAL}\n```"),
        ("text", f"Action: Sales\nAction Input: {TOTAL}"),
    ],
)
def test_the_answer_is_data_with_either_protocol(protocol, last, answer):
    step = call("python", code="6 * 7") if protocol == "native" else "```python\n6 * 7\n```"
    state = answer([step, last], protocol=protocol, max_steps=1)
    assert state["structured_response"] == Sales(name="Oslo", total=42)
    assert state["messages"][2].text == "42"
    assert state["messages"][-1].type == "ai" and TOTAL in state["messages"][-1].text
    first = answer.requests[0]
    assert (
        '"total"' in json.dumps(first["tools"])
        if protocol == "native"
        else '"total"' in first["messages"][0]["content"]
    )
    assert "tool_choice" not in first


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ("It is Oslo.", "not a JSON object"),
        (f"[{TOTAL}]", "not a JSON object"),
        ('{"name": "Oslo"}', "total"),
        (call("Sales", name="Oslo", total="many"), "integer"),
        (Reply(calls=[("python", {"code": "open('ran', 'w')"}), ("Sales", TOTAL)]), "by itself"),
        (Reply(calls=[("Sales", TOTAL[:-2])], finish="length"), "cut off"),
    ],
)
def test_an_answer_that_does_not_fit_is_corrected(wrong, told, answer, any_box):
    assert answer([wrong, TOTAL], protocol="native")["structured_response"].total == 42
    assert told in answer.requests[1]["messages"][-1]["content"] and not any_box.list_files()


def test_a_server_that_refuses_tools_still_gives_data(any_box):
    with ScriptedServer([f"Final Answer: {TOTAL}"], tools="reject") as server:
        agent = create_sandbox_agent(
            load_model("m", base_url=server.url), sandbox=any_box, response_format=Sales
        )
        assert agent.invoke({"messages": "Which?"})["structured_response"].total == 42


def test_langchains_strategies_and_a_json_schema_are_taken(answer):
    assert answer(['{"why": "no data"}'], ToolStrategy(Sales | Unknown))["structured_response"] == Unknown(
        why="no data"
    )
    assert answer([TOTAL], Sales.model_json_schema())["structured_response"] == json.loads(TOTAL)
    assert answer([TOTAL], ProviderStrategy(Sales))["structured_response"].total == 42
    assert answer.requests[0]["response_format"]["type"] == "json_schema"


async def test_a_turn_with_no_answer_does_not_keep_the_last_turns(any_box):
    model = ScriptedModel([TOTAL, "no", "no"])
    agent = create_sandbox_agent(
        model, sandbox=any_box, response_format=Sales, max_steps=1, checkpointer=InMemorySaver()
    )
    assert (await agent.ainvoke({"messages": "one"}, THREAD))["structured_response"].total == 42
    state = await agent.ainvoke({"messages": "two"}, THREAD)
    assert state["structured_response"] is None and "step limit" in state["messages"][-1].text


def test_the_answers_call_is_no_step(any_box):
    agent = create_sandbox_agent(
        ScriptedModel([call("Sales", name="Oslo", total=42)]), sandbox=any_box, response_format=Sales
    )
    assert [event for event in run_turn(agent, "?") if isinstance(event, Step | Answer)] == [Answer(TOTAL)]
