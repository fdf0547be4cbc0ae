import asyncio
import itertools

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from scripted import Reply, ScriptedModel, call

from sandbox.agent import ModelError, create_sandbox_agent
from sandbox.agent.events import Text, run_turn
from sandbox.agent.prompting import briefing
from sandbox.agent.prompting.compaction import SUMMARISE
from sandbox.agent.prompting.sizes import size_of

THREAD = {"configurable": {"thread_id": "one"}}
EUROS = "From now on, give amounts in euros."
CONTEXT = 4096


def is_summary(messages):
    return messages[0].text == SUMMARISE


def whole(messages):
    return "\n".join(message.text for message in messages)


def wordy_past(turns=40):
    return [m for n in range(turns) for m in (HumanMessage(f"q{n} " + "word " * 150), AIMessage(f"a{n}"))]


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_an_early_instruction_stays_word_for_word_and_compaction_is_rare(protocol, any_box, monkeypatch):
    def answer(messages):
        assert not is_summary(messages)
        return "ok" if "xxxx" in messages[-1].text else call("python", code="print('x' * 900)")

    monkeypatch.setattr(briefing, "today", lambda: "It is one day.")
    any_box.python("sales = [1]; open('made.txt', 'w').close()")
    model = ScriptedModel([answer] * 99)
    agent = create_sandbox_agent(
        model, sandbox=any_box, protocol=protocol, context_tokens=CONTEXT, checkpointer=InMemorySaver()
    )
    for question in [EUROS, *(f"Question {n}?" for n in range(20))]:
        state = agent.invoke({"messages": question}, THREAD)
    assert len(state["messages"]) == 21 * 4
    assert all(EUROS in whole(seen) and size_of(seen) < CONTEXT for seen in model.seen)
    texts = [[message.text for message in seen] for seen in model.seen]
    compacted = [after for before, after in itertools.pairwise(texts) if after[: len(before)] != before]
    assert 1 <= len(compacted) <= 8
    for request in map("\n".join, compacted):
        assert "sales (list)" in request and "made.txt" in request and request.count("one day") == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_the_model_summarises_what_is_too_long_to_quote_and_is_shown_all_of_it(is_async, any_box):
    def answer(messages):
        return f"Summary. {EUROS * (EUROS in messages[-1].text)}" if is_summary(messages) else "fine"

    model = ScriptedModel([answer] * 99)
    agent = create_sandbox_agent(model, sandbox=any_box, context_tokens=CONTEXT)
    given = {
        "messages": [
            SystemMessage("Be polite."),
            *wordy_past(9),
            EUROS,
            AIMessage("ok"),
            *wordy_past(),
            "now",
        ]
    }
    state = asyncio.run(agent.ainvoke(given)) if is_async else agent.invoke(given)
    *summaries, asked = model.seen
    assert len(summaries) > 1 and all(size_of(seen) < CONTEXT for seen in model.seen)
    assert all(f"q{n} " in whole([*itertools.chain(*model.seen)]) for n in range(40))
    assert EUROS in whole(asked) and "Be polite." in whole(asked)
    agent.invoke({"messages": [*state["messages"], "again"]})
    assert model.seen[-2] is asked and whole(model.seen[-1]).startswith(whole(asked))


def test_a_summary_is_not_streamed_to_the_user(any_box):
    model = ScriptedModel([lambda messages: "Summary." if is_summary(messages) else "fine"] * 99)
    agent = create_sandbox_agent(model, sandbox=any_box, context_tokens=CONTEXT, checkpointer=InMemorySaver())
    agent.update_state(THREAD, {"messages": wordy_past()}, as_node="model")
    events = list(run_turn(agent, "now", "one"))
    assert is_summary(model.seen[0]) and [event for event in events if isinstance(event, Text)] == [
        Text("fine")
    ]


def test_an_empty_summary_gives_way_to_excerpts_and_a_failed_one_loses_nothing(any_box):
    def fail(messages):
        raise RuntimeError

    model = ScriptedModel([fail, Reply("<think>hm", finish="length"), "fine"])
    agent = create_sandbox_agent(model, sandbox=any_box, context_tokens=CONTEXT)
    given = {"messages": [EUROS, AIMessage("ok"), *wordy_past(20), "now"]}
    with pytest.raises(ModelError):
        agent.invoke(given)
    assert agent.invoke(given)["messages"][-1].text == "fine"
    assert EUROS in whole(model.seen[-1])


def test_figures_do_not_pile_up_past_what_a_provider_takes(ask):
    steps = [
        call("python", code=f"for n in range(4): open(f'{{n}}.png', 'wb').write(b'\\x89PNG{step}')")
        for step in range(9)
    ]
    model = ScriptedModel([*steps, "done"], profile={"image_inputs": True, "max_input_tokens": 1_000_000})
    ask(model)
    shown = [sum(block["type"] == "image" for m in seen for block in m.content_blocks) for seen in model.seen]
    assert max(shown) == 20 and shown[-1] >= 4


def test_a_question_that_leaves_no_room_for_the_summary_does_not_cost_it_for_good(any_box):
    model = ScriptedModel(["ok"] * 99)
    agent = create_sandbox_agent(model, sandbox=any_box, context_tokens=CONTEXT, checkpointer=InMemorySaver())
    for question in [*(f"Question {n}?" for n in range(5)), EUROS, *(f"Question {n}?" for n in range(5))]:
        agent.invoke({"messages": question}, THREAD)
    fixed = size_of(model.seen[0])
    agent.invoke({"messages": "7" * (CONTEXT * 5 // 6 - fixed - 430)}, THREAD)
    assert EUROS not in whole(model.seen[-1])
    agent.invoke({"messages": "7" * 300}, THREAD)
    assert EUROS in whole(model.seen[-1])


def test_after_steps_are_dropped_the_model_is_told_what_they_left(box):
    first = call("python", code="total = 5.0; open('made.txt', 'w').close()")
    steps = [call("python", code=f"# {'note ' * 300}\n{n}") for n in range(8)]
    model = ScriptedModel([first, *steps, "done"])
    create_sandbox_agent(model, sandbox=box, context_tokens=2500).invoke({"messages": "Go."})
    assert first.calls[0][1]["code"] not in str(model.seen[-1])
    assert "total (float)" in whole(model.seen[-1]) and "made.txt" in whole(model.seen[-1])
