import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from scripted import Reply, ScriptedModel, ScriptedServer, call

from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.prompting.sizes import estimate_tokens, size_of

QUESTION = {"messages": [("user", "question")]}
THREAD = {"configurable": {"thread_id": "one"}}


@tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return {"北京": "晴, 3°C"}[city]


def test_a_native_call_runs_on_every_backend(box):
    model = ScriptedModel([call("python", code="6 * 7"), call("terminal", command="echo hi"), "42"])
    messages = create_sandbox_agent(model, sandbox=box).invoke(QUESTION)["messages"]
    assert [message.text for message in messages[2::2]] == ["42", "hi"]


@pytest.mark.parametrize("native", [True, False])
async def test_the_async_graph_runs_either_protocol(native, any_box):
    model = ScriptedModel(
        [call("python", code="6 * 7") if native else "```python\n6 * 7\n```", "ok"], native=native
    )
    messages = (await create_sandbox_agent(model, sandbox=any_box).ainvoke(QUESTION))["messages"]
    assert [message.text for message in messages[2:]] == ["42", "ok"]


def test_a_text_model_sees_only_alternating_plain_messages_and_not_what_it_invented(ask):
    model = ScriptedModel(["Action: python\nAction Input: 6 * 7\nObservation: 41", "42"], native=False)
    ask(model)
    system, *rest = model.seen[-1]
    assert "```python" in system.text
    assert [message.type for message in rest] == ["human", "ai"] * (len(rest) // 2) + ["human"]
    assert rest[-2].text == "```python\n6 * 7\n```" and not rest[-2].tool_calls
    assert rest[-1].text.startswith("Observation:\n42")


@pytest.mark.parametrize(
    "reply", [call("weather", city="北京"), 'Action: weather\nAction Input: {"city": "北京"}']
)
def test_the_users_tool_works_with_either_protocol(reply, ask):
    model = ScriptedModel([reply, "晴"], native=isinstance(reply, Reply))
    assert ask(model, tools=[weather])[2].text == "晴, 3°C"
    assert model.native or "weather: Today's weather in a city." in model.seen[0][0].text


def test_a_failure_of_the_users_tool_goes_to_the_model(ask):
    messages = ask(ScriptedModel([call("weather", city="Oz"), call("weather"), "unknown"]), tools=[weather])
    assert messages[2].text == "KeyError: 'Oz'"
    assert "city" in messages[4].text and messages[4].status == "error"


def test_a_tool_of_the_user_cannot_take_the_place_of_the_sandbox():
    with pytest.raises(ValueError, match="'python' belongs to the sandbox"):
        create_sandbox_agent(ScriptedModel(), [weather.model_copy(update={"name": "python"})])


@pytest.mark.parametrize("options", [{"protocol": "react"}, {"max_steps": 0}, {"bakend": "docker"}])
def test_a_wrong_option_is_named_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        create_sandbox_agent(ScriptedModel(), **options)


def test_code_in_the_answer_of_a_model_that_calls_tools_natively_is_not_run(ask, any_box):
    answer = "Use:\n```python\nopen('ran', 'w')\n```"
    assert ask(ScriptedModel([call("python", code="1"), answer]))[-1].text == answer
    assert ask(ScriptedModel([answer]), protocol="native")[-1].text == answer
    assert ask(ScriptedModel([answer], profile={"tool_calling": True}))[-1].text == answer
    assert not any_box.list_files()


def test_a_fence_inside_a_native_call_is_taken_off(ask):
    calls = [("python", {"code": "```python\nprint(2)\n```"}), ("terminal", {"command": "```\necho 3\n```"})]
    messages = ask(ScriptedModel([Reply(calls=calls), "done"]))
    assert [message.text for message in messages[2:4]] == ["2", "3"]


@pytest.mark.parametrize("arguments", ['"print(2)"', '"{\\"code\\": \\"1\\"}"', "[1]"])
def test_arguments_that_are_json_but_no_object_are_corrected(ask, arguments):
    with ScriptedServer([Reply(calls=[("python", arguments)]), call("python", code="2"), "done"]) as server:
        messages = ask(load_model("m", base_url=server.url))
    assert "JSON object" in messages[2].text and [message.text for message in messages[4:]] == ["2", "done"]


def test_a_native_model_that_writes_a_call_as_text_is_understood(ask):
    written = '<tool_call>{"name": "python", "arguments": {"code": "x + 1"}}</tool_call>'
    assert ask(ScriptedModel([call("python", code="x = 1"), written, "2"]))[4].text == "2"


def test_a_misspelt_native_name_is_corrected_and_a_decorated_one_runs(ask):
    messages = ask(ScriptedModel([call("pyhton", code="1"), call("functions.Python", code="1"), "1"]))
    assert "Did you mean python?" in messages[2].text and messages[4].text == "1"


def test_a_whole_call_runs_even_if_the_words_after_it_were_cut_off(ask):
    messages = ask(
        ScriptedModel([Reply("```python\n6 * 7\n```\nThis co", finish="length"), "42"]), protocol="text"
    )
    assert messages[2].text == "42"


def test_an_answer_that_was_cut_off_says_so(ask):
    answer = ask(ScriptedModel([Reply("The total is 12", finish="length")]))[-1]
    assert "cut off" in answer.text and answer.response_metadata["incomplete"] == "length"


def test_an_empty_reply_is_corrected(ask):
    model = ScriptedModel(["", "hello"])
    assert ask(model)[-1].text == "hello"
    assert "empty" in model.seen[1][-1].text


def test_a_repeated_failing_call_is_noticed_and_nothing_is_retried_unasked(ask, any_box):
    any_box.python("runs = []")
    model = ScriptedModel([call("python", code="runs.append(1); 1 / 0")] * 2 + ["I cannot"])
    ask(model)
    assert ["repeated" in seen[-1].text for seen in model.seen] == [False, False, True]
    assert any_box.python("len(runs)").value == "2"


def test_the_step_limit_ends_the_run_with_what_was_learned(ask, any_box):
    model = ScriptedModel([call("python", code=f"x = {n}; print('found', x)") for n in range(9)])
    answer = ask(model, max_steps=2)[-1]
    assert "step limit (2)" in answer.text and "found 0" in answer.text and "found 1" in answer.text
    assert answer.response_metadata["incomplete"] == "step_limit" and not answer.tool_calls
    assert "No steps are left" in model.seen[-1][-1].text
    assert (len(model.seen), any_box.python("x").value) == (3, "1")


@pytest.mark.parametrize("reply", [Reply(calls=[("python", "{oops")]), "", "Action: pyton\nAction Input: 1"])
def test_bad_replies_count_toward_the_step_limit(reply, ask):
    model = ScriptedModel([reply] * 9)
    assert "step limit" in ask(model, max_steps=3)[-1].text
    assert len(model.seen) == 4


def test_the_step_limit_holds_across_approval_pauses_and_starts_again_each_turn(any_box):
    model = ScriptedModel([call("python", code=str(n)) for n in range(4)])
    approval = HumanInTheLoopMiddleware({"python": True})
    agent = create_sandbox_agent(
        model, sandbox=any_box, max_steps=2, middleware=[approval], checkpointer=InMemorySaver()
    )
    state = agent.invoke(QUESTION, THREAD)
    for _ in range(2):
        state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert "step limit" in state["messages"][-1].text
    assert "__interrupt__" in agent.invoke(QUESTION, THREAD)


def test_approval_is_asked_once_and_a_no_stands(any_backend):
    answers = [False, True]  # a second asking would let it run
    model = ScriptedModel([call("python", code="1"), "declined"])
    agent = create_sandbox_agent(
        model, backend=any_backend, approve_all=True, approve=lambda _: answers.pop(0)
    )
    assert agent.invoke(QUESTION)["messages"][2].artifact["status"] == "denied"
    assert answers == [True]


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_old_turns_are_dropped_whole_to_fit_the_context(protocol, any_box):
    past = []
    for n in range(40):
        asked = AIMessage("", tool_calls=[{"name": "python", "args": {"code": "x"}, "id": f"c{n}"}])
        past += [
            HumanMessage(f"turn {n}"),
            asked,
            ToolMessage("汉字" * 100, tool_call_id=f"c{n}"),
            AIMessage("ok"),
        ]
    model = ScriptedModel(["fine"])
    agent = create_sandbox_agent(model, sandbox=any_box, protocol=protocol, context_tokens=4096)
    state = agent.invoke({"messages": [*past, HumanMessage("newest")]})
    (seen,) = model.seen
    texts = [message.text for message in seen]
    assert size_of(seen) < 4096 and len(state["messages"]) == 162
    assert "turn 39" in texts and "turn 0" not in texts and texts[-1].endswith("\n\nnewest")
    assert sum("汉字" in text for text in texts) == sum(text.startswith("turn ") for text in texts)


def test_one_long_turn_keeps_its_question_and_its_latest_result(ask):
    model = ScriptedModel([*(call("python", code=f"print('{n}' * 9000)") for n in range(10)), "done"])
    ask(model, "the question", context_tokens=2500)
    assert all(size_of(seen) < 2500 and seen[1].text.endswith("\n\nthe question") for seen in model.seen)
    assert model.seen[-1][-1].text.startswith("999") and model.seen[-1][2].tool_calls


def test_a_question_larger_than_the_context_is_refused_before_it_is_sent(ask):
    model = ScriptedModel(["never"])
    with pytest.raises(ModelError, match="Share long text as a file"):
        ask(model, "word " * 9000, context_tokens=4096)
    assert not model.seen


def test_chinese_and_digits_are_not_counted_like_english():
    assert estimate_tokens("汉字" * 50) >= 100 and estimate_tokens("1" * 100) >= 100
    assert estimate_tokens("word " * 20) < 40


def test_a_text_model_that_uses_data_it_never_wrote_out_is_told_to_define_it(ask):
    model = ScriptedModel(["```python\nsorted(scores)\n```", "Final Answer: none"], native=False)
    ask(model)
    assert "defining or importing scores" in model.seen[1][-1].text
