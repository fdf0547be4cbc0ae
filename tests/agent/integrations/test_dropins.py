import asyncio
import os

import pytest
from langchain_classic.agents import AgentType, initialize_agent
from langchain_community import tools as community
from langchain_core.language_models import FakeListLLM
from langchain_experimental import tools as experimental
from langchain_experimental.agents.agent_toolkits import create_python_agent
from langchain_experimental.utilities import PythonREPL as OriginalREPL

from sandbox import Limits, Policy
from sandbox.agent import PythonAstREPLTool, PythonREPL, PythonREPLTool, ShellTool
from sandbox.agent.sessions.tools import unwrapped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def react(*steps):
    actions = [f"I will try.\nAction: {tool}\nAction Input: {given}" for tool, given in steps]
    return FakeListLLM(responses=[*actions, "Final Answer: done"])


def observations(agent):
    answer = agent.invoke({"input": "Go."})
    assert answer["output"] == "done"
    return [seen for _, seen in answer["intermediate_steps"]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (PythonREPLTool, experimental.PythonREPLTool),
        (PythonAstREPLTool, experimental.PythonAstREPLTool),
        (ShellTool, community.ShellTool),
    ],
)
def test_names_and_arguments_are_the_originals(ours, theirs):
    assert (ours().name, list(ours().args)) == (theirs().name, list(theirs().args))


def test_the_real_python_agent_runs_its_code_off_the_host(any_box):
    code = "```python\nimport os\nos.environ['SANDCELL_CANARY'] = 'set'\nx = 6\n```"
    agent = create_python_agent(
        react(("Python_REPL", code), ("Python_REPL", "print(x * 7)")),
        tool=PythonREPLTool(sandbox=any_box),
        agent_executor_kwargs={"return_intermediate_steps": True},
    )
    assert observations(agent)[1] == "42"
    assert "SANDCELL_CANARY" not in os.environ


def test_all_three_work_in_initialize_agent(any_box):
    agent = initialize_agent(
        [kind(sandbox=any_box) for kind in (PythonREPLTool, PythonAstREPLTool, ShellTool)],
        react(
            ("Python_REPL", "n = open('a.txt', 'w').write('hi')"),
            ("terminal", "rm a.txt"),
            ("terminal", '["cat a.txt", "echo !"]'),
            ("python_repl_ast", "n"),
        ),
        agent=AgentType.ZERO_SHOT_REACT_DESCRIPTION,
        return_intermediate_steps=True,
    )
    _, refusal, text, value = observations(agent)
    assert "`rm` is not an allowed program" in refusal
    assert (text, value) == ("hi!", "2")


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ("python_version = 3", "python_version = 3"),
        ("```py\r\n  a = 1\r\n  a\r\n```\n", "a = 1\r\na"),
        ("```\nx\n```", "x"),
        ("```python\nx", "x"),
        ("```python print(1)```", "print(1)"),
        ("```x```", "x"),
        ("`x + 1`", "x + 1"),
        ("python\nx", "x"),
        ("s = '```'  # `", "s = '```'  # `"),
    ],
)
def test_only_markdown_is_stripped(given, code):
    assert unwrapped(given) == code


def test_the_originals_faults_are_absent(any_box):
    tool = PythonAstREPLTool(sandbox=any_box)
    assert (
        tool.run("k = 2\ndef f(): return [k * i for i in range(2)]\nprint('first')\nf()") == "first\n[0, 2]"
    )
    failure = tool.run("seen = []\nprint('before')\nseen.append(1) or 1 / 0")
    assert "before" in failure and "ZeroDivisionError" in failure
    assert tool.run("seen") == "[1]"  # the last line ran once


def test_each_tool_has_a_session_and_limits_of_its_own(any_backend):
    with (
        PythonREPLTool(backend=any_backend) as one,
        PythonREPLTool(backend=any_backend, limits=Limits(timeout=0.5)) as other,
    ):
        one.run("x = 1")
        assert "NameError" in other.run("x")
        assert "time limit of 0.5" in other.run("import time; time.sleep(20)")
    assert one.sandbox.closed


def test_a_borrowed_sandbox_stays_open(any_box):
    ShellTool(sandbox=any_box).close()
    assert not any_box.closed


def test_an_argument_that_would_have_no_effect_is_an_error(any_box):
    with pytest.raises(TypeError, match="polcy"):
        ShellTool(polcy=Policy())
    with pytest.raises(ValueError, match="policy"):
        ShellTool(sandbox=any_box, policy=Policy())


def test_the_shell_tool_describes_its_policy():
    assert "Allowed programs: ls, pwd." in ShellTool(policy=Policy(allow=["ls", "pwd"])).description


@pytest.mark.parametrize(
    ("typed", "expected"), [("y", "ran"), ("", "The user declined it, and nothing ran.")]
)
def test_ask_human_input_waits_for_a_yes(any_box, monkeypatch, typed, expected):
    monkeypatch.setattr("builtins.input", lambda prompt: typed)
    assert ShellTool(sandbox=any_box, ask_human_input=True).run("echo ran") == expected


async def test_calls_made_together_share_one_sandbox_and_its_variables(any_backend):
    with PythonAstREPLTool(backend=any_backend, locals={"seen": []}) as tool:
        await asyncio.gather(*(tool.ainvoke(f"seen.append({n})") for n in range(4)))
        assert await tool.ainvoke("sorted(seen)") == "[0, 1, 2, 3]"


def test_a_yes_covers_the_script_that_was_shown(any_backend, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with ShellTool(backend=any_backend, approve_all=True, ask_human_input=True) as tool:
        assert tool.run({"commands": ["echo a", "echo b"]}) == "a\nb"


@pytest.mark.parametrize(
    "code", ["print(1)\nprint('a', end='')", "x = 1", "n + 1", "```python\nprint(n)\n```"]
)
def test_the_repl_utility_returns_what_the_original_does(code, any_box):
    assert PythonREPL(sandbox=any_box, _globals={"n": 2}).run(code) == OriginalREPL(_globals={"n": 2}).run(
        code
    )


def test_the_repl_utility_keeps_its_session_through_errors_and_timeouts(any_backend):
    with PythonREPL(backend=any_backend) as repl:
        repl.locals["n"] = 2
        assert "ZeroDivisionError" in repl.run("x = n; 1 / 0")
        assert "time limit" in repl.run("import time; time.sleep(20)", timeout=0.2)
        assert repl.run("print(x)") == "2\n"
    assert repl.sandbox.closed
