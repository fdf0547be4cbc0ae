"""A person's decision holds, whatever HumanInTheLoopMiddleware's `when` says on resume."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from scripted import Reply, ScriptedModel, call

from sandbox.agent import SandboxMiddleware, create_sandbox_agent

THREAD = {"configurable": {"thread_id": "one"}}
QUESTION = {"messages": [("user", "go")]}
APPROVE, REJECT, RESPOND = {"type": "approve"}, {"type": "reject"}, {"type": "respond", "message": "no"}
MODES = ["batched", "per_call"]


def edit(name="python", **args):
    return {"type": "edit", "edited_action": {"name": name, "args": args}}


def appends(*words):
    return Reply(calls=[("python", {"code": f"ran.append({word!r})"}) for word in words])


def review(asks, mode="batched", kind=HumanInTheLoopMiddleware):
    """Asks about each call that holds one of the words in the list `asks`, which a test may change."""
    rule = {
        "allowed_decisions": ["approve", "edit", "reject", "respond"],
        "when": lambda request: any(word in str(request.tool_call["args"]) for word in asks),
    }
    return kind(dict.fromkeys(["python", "pay"], rule), interrupt_mode=mode)


def resume(mode, *decisions):
    return Command(resume={"decisions": list(decisions)} if mode == "batched" else decisions[0])


@pytest.fixture(params=["sync", "async"])
def run(request):
    if request.param == "sync":
        return lambda agent, given: agent.invoke(given, THREAD)
    return lambda agent, given: asyncio.run(agent.ainvoke(given, THREAD))


@pytest.fixture
def ran(any_box):
    any_box.python("ran = []")
    return lambda: any_box.python("print(*ran, end='')").stdout


def test_a_rejected_call_never_runs_on_any_backend(box):
    asks, model = ["open"], ScriptedModel([call("python", code="open('ran', 'w')"), "done"])
    agent = create_sandbox_agent(model, sandbox=box, middleware=[review(asks)], checkpointer=InMemorySaver())
    agent.invoke(QUESTION, THREAD)
    asks.clear()
    assert "rejected" in agent.invoke(resume("batched", REJECT), THREAD)["messages"][2].text
    assert not box.list_files()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        (REJECT, "free"),
        (RESPOND, "free"),
        (edit(code="ran.append('new')"), "new free"),
        (APPROVE, "old free"),
    ],
)
def test_a_decision_holds_when_another_agent_resumes(mode, decision, expected, run, ran, any_box):
    class Subclass(HumanInTheLoopMiddleware):
        pass

    saver, model = InMemorySaver(), ScriptedModel([appends("old", "free"), "done"])
    first, second = (
        create_sandbox_agent(
            model, sandbox=any_box, middleware=[review(asks, mode, Subclass)], checkpointer=saver
        )
        for asks in (["old"], [])
    )
    assert "__interrupt__" in run(first, QUESTION)
    assert run(second, resume(mode, decision))["messages"][-1].text == "done"
    assert ran() == expected


@pytest.mark.parametrize("later", [["b'"], ["a'", "b'", "c'"], ["b'", "c'"]])
def test_decisions_stay_with_the_calls_that_were_shown(later, run, ran, any_box):
    asks, model = ["a'", "c'"], ScriptedModel([appends("a", "b", "c"), "done"])
    agent = create_sandbox_agent(
        model, sandbox=any_box, middleware=[review(asks)], checkpointer=InMemorySaver()
    )
    run(agent, QUESTION)
    asks[:] = later
    run(agent, resume("batched", REJECT, APPROVE))
    assert ran() == "b c"


@pytest.mark.parametrize("mode", MODES)
def test_a_rejected_call_of_the_users_own_tool_never_runs(mode, run, any_box):
    paid, asks = [], ["5"]

    def pay(amount: int) -> None:
        """Pays."""
        paid.append(amount)

    model = ScriptedModel([call("pay", amount=5), call("pay", amount=1), "done"])
    agent = create_sandbox_agent(
        model, [pay], sandbox=any_box, middleware=[review(asks, mode)], checkpointer=InMemorySaver()
    )
    run(agent, QUESTION)
    asks.clear()
    run(agent, resume(mode, REJECT))
    assert paid == [1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("changes_its_mind", [True, False])
@pytest.mark.parametrize("decision", [REJECT, edit(code="ran.append('new')")], ids=["reject", "edit"])
def test_a_plain_agent_runs_nothing_against_a_decision(
    mode, ours_first, changes_its_mind, decision, ran, any_box
):
    asks, model = ["old"], ScriptedModel([appends("old"), appends("next"), "done"])
    stack = [SandboxMiddleware(sandbox=any_box), review(asks, mode)][:: 1 if ours_first else -1]
    agent = create_agent(model, middleware=stack, checkpointer=InMemorySaver())
    agent.invoke(QUESTION, THREAD)
    if changes_its_mind:
        asks.clear()
    agent.invoke(resume(mode, decision), THREAD)
    assert ran() == ("next" if changes_its_mind or decision is REJECT else "new next")


def test_a_subclass_that_decides_for_itself_cannot_run_a_rejected_call(ran, any_box):
    class AsksOnce(HumanInTheLoopMiddleware):
        asked = False

        def after_model(self, state, runtime):
            asked, self.asked = self.asked, True
            return None if asked else super().after_model(state, runtime)

    model = ScriptedModel([appends("a", "b"), "done"])
    agent = create_sandbox_agent(
        model, sandbox=any_box, middleware=[AsksOnce({"python": True})], checkpointer=InMemorySaver()
    )
    agent.invoke(QUESTION, THREAD)
    assert "nothing ran" in agent.invoke(resume("batched", APPROVE, REJECT), THREAD)["messages"][3].text
    assert ran() == ""


@pytest.mark.parametrize("first", [call("python", code="5"), call("pay", amount=5)])
def test_a_call_edited_into_another_tool_runs_in_the_conversations_sandbox(first, run, any_box):
    def pay(amount: int) -> None:
        """Pays."""

    any_box.write_file("mine.txt", "mine")
    agent = create_sandbox_agent(
        ScriptedModel([first, "done"]),
        [pay],
        sandbox=any_box,
        middleware=[review(["5"])],
        checkpointer=InMemorySaver(),
    )
    run(agent, QUESTION)
    state = run(agent, resume("batched", edit("terminal", command="cat mine.txt")))
    assert state["messages"][2].artifact["stdout"] == "mine"


def test_a_tool_that_asks_its_own_question_gets_the_answer(any_box):
    def pay(amount: int) -> str:
        """Pays."""
        return interrupt("Which account?")

    model = ScriptedModel([call("pay", amount=1), "done"])
    agent = create_sandbox_agent(
        model, [pay], sandbox=any_box, middleware=[review([], "per_call")], checkpointer=InMemorySaver()
    )
    agent.invoke(QUESTION, THREAD)
    assert agent.invoke(Command(resume="savings"), THREAD)["messages"][2].text == "savings"


@pytest.mark.parametrize("mode", MODES)
def test_a_decision_in_a_subagent_holds_there_and_leaves_its_caller_alone(mode, ran, any_box):
    asks = ["old"]
    inner = create_sandbox_agent(
        ScriptedModel([appends("old"), "declined"]), sandbox=any_box, middleware=[review(asks, mode)]
    )

    def delegate() -> str:
        """Asks the other agent."""
        return inner.invoke(QUESTION)["messages"][-1].text

    model = ScriptedModel([call("delegate"), appends("next"), "done"])
    outer = create_sandbox_agent(model, [delegate], sandbox=any_box, checkpointer=InMemorySaver())
    outer.invoke(QUESTION, THREAD)
    asks.clear()
    assert outer.invoke(resume(mode, REJECT), THREAD)["messages"][2].text == "declined"
    assert ran() == "next"
