"""Several tries at a question, with scripted models and real sandboxes."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from scripted import ScriptedModel, call

from sandbox import Pool
from sandbox.agent import create_sandbox_agent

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
