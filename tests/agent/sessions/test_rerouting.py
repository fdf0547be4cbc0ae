"""Python that a model sends to the terminal runs as a snippet, under a snippet's rules."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_model_call
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from sandbox import Policy, Sandbox
from sandbox.agent import SandboxMiddleware, TerminalTool, create_sandbox_agent
from sandbox.agent.protocol.stray_python import bare_python, python_command
from tests.scripted import Reply, ScriptedModel, call

QUESTION = {"messages": [("user", "question")]}
THREAD = {"configurable": {"thread_id": 1}}
SCRIPT = """\
'''Prints what it is given.'''
from __future__ import annotations
import os, pickle, sys
import helper
class Point: pass
if __name__ == "__main__":
    x = "the script's"
    pickle.dumps(Point())
    print(sys.argv, os.path.basename(__file__), os.path.basename(os.getcwd()), helper.VALUE, "a\\tb")
    sys.exit(len(sys.argv) - 1)
"""


def terminal(command):
    return call("terminal", command=command)


def results_of(box, *replies, **options):
    script = [terminal(each) if isinstance(each, str) else each for each in replies]
    agent = create_sandbox_agent(ScriptedModel([*script, "done"]), sandbox=box, max_steps=50, **options)
    return [each for each in agent.invoke(QUESTION)["messages"] if isinstance(each, ToolMessage)]


def test_each_form_runs_in_the_session(any_box):
    any_box.python("x = 6\nopen('code.txt', 'w').write('print(x * 7)')")
    forms = [
        "print(x * 7)",
        "x * 7",
        "6 * 7",
        "import math\nfor n in [42]:\n    print(n)",
        "  y = 7\n  print(x * y)",
        "```python\nprint(x * 7)\n```",
        "python\nprint(x * 7)",
        "python print(x * 7)",
        "python -c 'print(x * 7)'",
        'python3 -u -c "\nif __name__ == \\"__main__\\":\n    print(x * 7)\n" 2>&1',
        "/usr/bin/python3.12 -c '\n    y = 7\n    print(x * y)'",
        "python -c 'import sys; print(x * int(sys.argv[1]))' 7",
        "python3 - <<EOF\ny = 7\nprint(x * y)\nEOF",
        "python <<'END'\nprint(x * len('$a `b` '))\nEND\n",
        "cat <<EOF | python\nprint(x * 7)\nEOF",
        "python3 <<< 'print(x * 7)'",
        "echo 'print(x * 7)' | python",
        "echo -e 'y = 7\\nprint(x * y)' | python3 -",
        "printf 'y = 7\\nprint(x * y)\\n' | python3",
        "cat code.txt | python",
        "python < code.txt",
        "cd . && python -c 'print(x * 7)'",
    ]
    found = [(each.name, each.artifact["observation"].strip()) for each in results_of(any_box, *forms)]
    assert dict(zip(forms, found, strict=True)) == dict.fromkeys(forms, ("python", "42"))


def test_a_script_behaves_as_one_and_leaves_the_session_as_it_was(box):
    box.write_file("sub/run.py", SCRIPT)
    box.write_file("sub/helper.py", "VALUE = 1")
    box.write_file("sub/bad.py", "x = 1\n1 / 0")
    state = "print(x, sys.argv, sys.path, os.getcwd(), sys.modules['__main__'].x, [*filter(lambda n: n[1:2] != '_', dir())])"
    before = box.python(f"import os, sys\nx = 5\n{state}").stdout
    first, _, second, _, third, bad = results_of(
        box,
        "cd sub && python run.py 'a b' --flag",
        call("python", code="open('sub/helper.py', 'w').write('VALUE = 22');"),
        "python sub/run.py",
        "cd sub",
        "python3 run.py",
        "python bad.py",
    )
    assert first.artifact["stdout"] == "['run.py', 'a b', '--flag'] run.py sub 1 a\tb\n"
    assert (first.status, first.artifact["exit_code"]) == ("error", 2)
    assert second.artifact["stdout"].startswith("['sub/run.py'] run.py ") and " 22 " in second.text
    assert (third.status, third.artifact["stdout"]) == ("success", "['run.py'] run.py sub 22 a\tb\n")
    assert 'bad.py", line 2' in bad.text and "ZeroDivisionError" in bad.text
    assert box.python(state).stdout == before


def test_any_text_of_a_script_arrives_whole(any_box):
    any_box.write_file("quotes.py", b"# coding: latin-1\r\nprint('''\xe9\\\r\n''', \"\"\"\\\\\"\"\")")
    assert results_of(any_box, "python quotes.py")[0].artifact["stdout"] == "é \\\n"


def test_a_mistake_in_a_later_line_is_reported_as_pythons(any_box):
    assert "SyntaxError" in results_of(any_box, "import math\nprint(math.pi")[0].text


@pytest.mark.parametrize(
    "text",
    [
        *["ls", "ls -l", "x=1", "true", "time", "time (ls)", "df", "echo [1]", "python --version", "jobs"],
        *["rm -rf /x", "make", "ls > out.txt", "run.sh", "time (make)", "PATH=x", "ls & ls", "", "# note"],
        *["f()\n{\nls\n}", "python", "python -m pip list", "python -i a.py", "python -c", "pip install x"],
        *["python -c 'print(1)' > out", "python a.py | head", "python a.py; ls", "ls && python a.py"],
        *["A=1 python a.py", "python a.py *.csv", 'python -c "print($x)"', "python <<E\nprint($(ls))\nE"],
        *["echo 5 | python a.py", "python a.py < data", "ls | python", "cd x || python a.py"],
        *["(python a.py)", "! python a.py", "python a.py &", "job start python a.py", "python -c '\ud800"],
    ],
    ids=ascii,
)
def test_other_commands_are_left_alone(text):
    variables = {"ls", "x", "true", "time", "df", "l"}
    assert python_command(text, Policy()) is None
    assert bare_python(text, Policy(), lambda: variables) is None
    assert bare_python(text, Policy(allow=["*"]), lambda: variables) is None


@pytest.mark.parametrize("policy", [Policy(also=["python"]), Policy(ask=["python"]), Policy(allow=["*"])])
def test_where_python_is_a_program_it_stays_one(policy):
    for text in ("python a.py", "python -c 'print(1)'", "echo 'print(1)' | python"):
        assert python_command(text, policy) is None and bare_python(text, policy, set) is None
    assert bare_python("import os\nprint(os.name)", policy, set) == "import os\nprint(os.name)"


def test_what_cannot_be_known_yet_or_found_is_refused_as_a_command(any_box):
    any_box.write_file("a.py", "print('old')")
    write = ("python", {"code": "open('a.py', 'w').write('print(42)')"})
    both = Reply(calls=[write, ("terminal", {"command": "python a.py"})])
    _, *refused = results_of(
        any_box, both, "python missing.py", "python .", "cd /usr && python -c 'print(1)'"
    )
    assert [(each.name, each.artifact["status"]) for each in refused] == [("terminal", "denied")] * 4


def test_the_python_is_what_is_approved_and_logged(any_backend, tmp_path):
    asked = []

    def approve(request):
        asked.append(request)
        return len(asked) > 1

    log = tmp_path / "audit.jsonl"
    model = ScriptedModel([terminal("python a.py"), terminal("python -c 'print(2)'"), "done"])
    with Sandbox(any_backend, approve=approve, approve_all=True, audit=log) as box:
        box.write_file("a.py", "#\n" * 100 + "open('canary', 'w')")
        create_sandbox_agent(model, sandbox=box).invoke(QUESTION)
        assert "canary" not in box.list_files()
    assert [request.tool for request in asked] == ["python", "python"]
    assert "\nopen('canary', 'w')\n" in asked[0].input and asked[1].input == "print(2)"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["tool"], line["input"]) for line in lines] == [(each.tool, each.input) for each in asked]
    assert "canary" not in str(model.seen[-1])  # a declined call reads no file to the model
    assert model.seen[-1][2].tool_calls[0]["args"] == {"command": "python a.py"}


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_review_of_python_sees_it(any_box, is_plain, decision):
    code = "open('canary', 'w').close()"
    model = ScriptedModel([terminal(f'python -c "{code}"'), "done"])
    review = HumanInTheLoopMiddleware({"python": True})
    if is_plain:
        stack = [review, SandboxMiddleware(sandbox=any_box)]
        agent = create_agent(model, middleware=stack, checkpointer=InMemorySaver())
    else:
        agent = create_sandbox_agent(
            model, sandbox=any_box, middleware=[review], checkpointer=InMemorySaver()
        )
    [request] = asyncio.run(agent.ainvoke(QUESTION, THREAD))["__interrupt__"][0].value["action_requests"]
    assert (request["name"], request["args"]) == ("python", {"code": code})
    assert "canary" not in any_box.list_files()
    agent.invoke(Command(resume={"decisions": [{"type": decision}]}), THREAD)
    assert ("canary" in any_box.list_files()) == (decision == "approve")


def test_a_review_of_the_terminal_alone_is_not_escaped(any_box):
    model = ScriptedModel([terminal("print(1)"), "done"])
    review = HumanInTheLoopMiddleware({"terminal": True})
    agent = create_sandbox_agent(model, sandbox=any_box, middleware=[review], checkpointer=InMemorySaver())
    [request] = agent.invoke(QUESTION, THREAD)["__interrupt__"][0].value["action_requests"]
    assert request["name"] == "terminal"


def test_without_the_python_tool_it_is_refused(any_box):
    @wrap_model_call
    def withhold(request, handler):
        return handler(request.override(tools=[tool for tool in request.tools if tool.name != "python"]))

    assert results_of(any_box, "print(1)", middleware=[withhold])[0].artifact["status"] == "denied"
    agent = create_agent(ScriptedModel([terminal("print(1)"), "done"]), [TerminalTool(sandbox=any_box)])
    assert agent.invoke(QUESTION)["messages"][2].artifact["status"] == "denied"


def test_a_bash_block_of_the_text_protocol_is_rerouted(ask):
    messages = ask(ScriptedModel(["```bash\npython -c 'print(6 * 7)'\n```", "done"]), protocol="text")
    assert (messages[2].name, messages[2].artifact["stdout"]) == ("python", "42\n")


def test_a_library_that_a_script_imports_stays_imported(any_box):
    any_box.write_file("wave/a.wav", "")
    any_box.write_file("a.py", "import wave")
    assert results_of(any_box, "python a.py")[0].status == "success"
    assert any_box.python("import sys; 'wave' in sys.modules").value == "True"


def test_a_script_reads_the_workspaces_modules_anew_and_the_session_keeps_its_own(box):
    box.write_file(
        "bin/a.py", "import sys; sys.path.append('.')\nimport near; from lib import far\nprint(near.V, far.V)"
    )

    def run_with(value):
        for path in "near.py", "lib/far.py":
            box.write_file(path, f"V = {value}")
        return results_of(box, "python bin/a.py")[0].text

    assert run_with(1) == "1 1"
    box.python("import near")
    assert run_with(22) == "22 22"
    again = box.python("import near as same; same is near, near.V")
    assert again.value == "(True, 1)" and "near.py has changed" in again.observation


def test_variables_named_after_builtins_do_not_break_a_script(any_box):
    any_box.write_file("a.py", "print(type(1).__name__)")
    any_box.python("type = list = str = set = dict = vars = next = iter = any = all = 7")
    results = results_of(any_box, "python a.py", "cd . && python -c 'print(type)'")
    assert [each.text for each in results] == ["int", "7"]
