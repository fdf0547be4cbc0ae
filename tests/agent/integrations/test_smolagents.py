"""A real CodeAgent, with a scripted model and Sandcell's executor."""

import json
import os
import subprocess
import sys
from itertools import takewhile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from smolagents import (
    AgentImage,
    AgentText,
    ChatMessage,
    CodeAgent,
    FinalAnswerTool,
    Model,
    ToolCallingAgent,
    tool,
)
from support import kill_supervisor

from sandbox import Limits, Policy
from sandbox.agent.integrations.smolagents import SandcellExecutor


class Script(Model):
    """Replies with each snippet in turn. `seen` has what it was told last before each."""

    def __init__(self):
        super().__init__()
        self.snippets, self.seen = [], []

    def generate(self, messages, **options):
        latest = list(takewhile(lambda message: message.role == "tool-response", reversed(messages)))
        self.seen.append("\n".join(part["text"] for message in latest for part in message.content))
        return ChatMessage("assistant", f"<code>\n{self.snippets.pop(0)}\n</code>")


def agent_with(executor, *tools, **options):
    return CodeAgent(list(tools), Script(), executor=executor, verbosity_level=-1, **options)


def run(agent, *snippets, **options):
    """Returns the answer, and leaves in `agent.told` what the model read after each snippet but the last."""
    agent.model.snippets, agent.model.seen = list(snippets), []
    answer = agent.run("A task.", **options)
    assert not agent.model.snippets
    agent.told = agent.model.seen[1:]
    return answer


@tool
def price(item: str, count: int = 1) -> dict:
    """Gives a price.

    Args:
        item: what to buy.
        count: how many.
    """
    return {"total": {"tea": 3}[item] * count, "pid": os.getpid()}


@tool
def mirror(image: Image.Image) -> Image.Image:
    """Mirrors an image.

    Args:
        image: the image.
    """
    return AgentImage(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))


@pytest.fixture
def agent(any_box):
    return agent_with(SandcellExecutor(any_box), price, mirror)


def test_an_agent_uses_tools_and_variables_and_answers_with_data(backend):
    image = Image.frombytes("L", (2, 1), b"\x01\x02")
    with agent_with(SandcellExecutor(backend=backend), price, mirror) as agent:
        answer = run(
            agent,
            "tea = price('tea', count=2)\nprint('printed')\ntea['total']",
            "print('before')\nprice('gold')",
            "try:\n    final_answer([tea, grid * 2, mirror(image)])\nexcept Exception:\n    pass\ntea = None",
            additional_args={"grid": np.arange(3, dtype="int8"), "image": image},
        )
        assert answer[0] == {"total": 6, "pid": os.getpid()}
        assert answer[1].dtype == "int8" and answer[1].tolist() == [0, 2, 4]
        assert answer[2].tobytes() == b"\x02\x01"
        assert "Execution logs:\nprinted\nLast output from code snippet:\n6" in agent.told[0]
        assert "Execution logs:\nbefore" in agent.told[1] and "KeyError: 'gold'" in agent.told[1]
        assert run(agent, "final_answer(answer=tea['total'])", reset=False) == 6
    assert agent.python_executor.sandbox.closed


def test_a_timeout_keeps_the_session(backend):
    with agent_with(SandcellExecutor(backend=backend, limits=Limits(timeout=1))) as agent:
        assert run(agent, "x = 7", "import time\nprint('waiting')\ntime.sleep(20)", "final_answer(x)") == 7
    assert "waiting" in agent.told[1] and "time limit of 1 s" in agent.told[1]


def test_frames_and_figures_come_back(agent):
    frame = pd.DataFrame({"n": [1, 2], "day": pd.to_datetime(["2024-01-01", "2024-01-02"])})
    answer = run(agent, "final_answer(frame.assign(n=frame.n * 2))", additional_args={"frame": frame})
    pd.testing.assert_frame_equal(answer, frame.assign(n=[2, 4]))
    code = (
        "from matplotlib.figure import Figure\nf = Figure(facecolor='red')\nf.add_subplot()\nfinal_answer(f)"
    )
    picture = run(agent, code)
    assert picture.to_raw().getpixel((0, 0)) == (255, 0, 0, 255)
    given = {"earlier": [picture, AgentText("text")]}
    code = "final_answer((earlier[0].size, earlier[1]))"
    assert run(agent, code, additional_args=given) == (picture.to_raw().size, "text")


def test_each_run_gets_the_tools_and_variables_as_they_are_then(agent):
    items = [1]
    assert run(agent, "kept = price\nfinal_answer(items)", additional_args={"items": items}) == [1]
    items.append(2)
    del agent.tools["price"]
    assert run(agent, "price('tea')", "kept('tea')", "final_answer(items)") == [1, 2]
    assert "NameError" in agent.told[0] and "does not offer" in agent.told[1]
    agent.tools["cost"] = price
    assert run(agent, "final_answer(cost('tea')['total'])") == 3


def test_the_variables_are_sent_again_to_a_sandbox_that_died(any_box):
    def kill_once(step):
        if step.step_number == 1:
            kill_supervisor(any_box)

    agent = agent_with(SandcellExecutor(any_box), step_callbacks=[kill_once])
    assert run(agent, "n += 1", "n", "final_answer(n)", additional_args={"n": 1}) == 1
    assert "as they were first given: n." in agent.told[1]


def test_the_first_answer_stands_and_no_tool_runs_after_it(agent):
    code = "try:\n    final_answer('first')\nexcept:\n    later = price('tea')\nfinal_answer('second')"
    assert run(agent, code) == "first"
    assert "later" not in agent.python_executor.sandbox.variables()


def test_a_variable_does_not_hide_a_tool_for_good(agent):
    steps = (
        "final_answer = 5",
        "def price(item): return 0",
        "final_answer(final_answer_variable + price('tea')['total'])",
    )
    assert run(agent, *steps) == 8
    assert "now called final_answer_variable" in agent.told[0]
    agent.python_executor.sandbox.python("mirror = 'from before it was a tool'")
    assert run(agent, "mirror(None)", "final_answer(mirror_variable)") == "from before it was a tool"


def test_a_custom_final_answer_and_its_checks(any_box):
    class Sourced(FinalAnswerTool):
        inputs = FinalAnswerTool.inputs | {"source": {"type": "string", "description": "Where from."}}

        def forward(self, answer, source):
            return {"answer": answer, "source": source}

    def is_even(answer, memory, agent):
        return answer["answer"] % 2 == 0

    agent = agent_with(SandcellExecutor(any_box), Sourced(), final_answer_checks=[is_even])
    steps = "final_answer(2)", "final_answer(1, 'a')", "final_answer(2, source='b')"
    assert run(agent, *steps) == {"answer": 2, "source": "b"}
    assert "'source'" in agent.told[0] and "is_even failed" in agent.told[1]
    agent.cleanup()
    assert not any_box.closed


def test_a_managed_agent_runs_in_a_sandbox_of_its_own(any_box, any_backend):
    with agent_with(SandcellExecutor(backend=any_backend), name="adder", description="Adds.") as adder:
        adder.model.snippets = ["final_answer(sum(numbers))"]
        manager = agent_with(SandcellExecutor(any_box), managed_agents=[adder])
        steps = (
            "adder('Add.', max_steps=99)",
            "final_answer(adder('Add.', additional_args={'numbers': [20, 22]}))",
        )
        assert run(manager, *steps).endswith("42")
        assert "no argument 'max_steps'" in manager.told[0]
        with pytest.raises(ValueError, match="adder needs a sandbox of its own"):
            run(agent_with(adder.python_executor, managed_agents=[adder]))


def test_a_managed_agent_that_would_run_code_on_the_host_is_refused(any_box):
    bare = agent_with(None, name="bare", description="Has no executor.")
    between = ToolCallingAgent([], Script(), managed_agents=[bare], name="between", description="Passes on.")
    for managed in bare, between:
        with pytest.raises(ValueError, match=r"bare would run its code on the host.*SandcellExecutor"):
            run(agent_with(SandcellExecutor(any_box), managed_agents=[managed]))


def test_what_cannot_cross_is_named_and_never_unpickled(agent, tmp_path):
    canary = tmp_path / "canary"
    code = f"class Odd:\n    def __reduce__(self): return open, ({str(canary)!r}, 'w')\nfinal_answer(Odd())"
    assert run(agent, code, "print('\\x1b[2J')\nraise SystemExit(3)", "final_answer(None)") is None
    assert "type Odd cannot cross" in agent.told[0] and not canary.exists()
    assert "\\x1b[2J" in agent.told[1] and "status 3" in agent.told[1]
    with pytest.raises(ValueError, match="'rows' cannot be copied"):
        run(agent, additional_args={"rows": (n for n in ())})


def test_the_policy_and_the_audit_log_know_each_tool_by_name(any_backend, tmp_path):
    log = tmp_path / "audit.jsonl"
    executor = SandcellExecutor(backend=any_backend, policy=Policy(ask=["price"]), audit=log)
    with agent_with(executor, price) as agent:
        assert run(agent, "price('tea')", "final_answer(1)") == 1
    assert "needs a person's approval" in agent.told[0]
    lines = {(line["tool"], line["status"]) for line in map(json.loads, log.read_text().splitlines())}
    assert {("price()", "denied"), ("final_answer()", "ok")} <= lines


def test_it_imports_no_langchain(any_backend):
    code = f"""
import sys
from smolagents import FinalAnswerTool
from sandbox.agent.integrations.smolagents import SandcellExecutor
with SandcellExecutor(backend={any_backend!r}) as executor:
    executor.send_variables({{"n": 1}})
    executor.send_tools({{"final_answer": FinalAnswerTool()}})
    print(executor("final_answer(n)").output, [name for name in sys.modules if name.startswith(("langchain", "langgraph"))])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 []\n"
