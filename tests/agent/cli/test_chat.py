import signal
from pathlib import Path

import pytest
from scripted import Fault, call


def echo(messages):
    return f"Result: {messages[-1]['content']}"


def python(code):
    return call("python", code=code)


def chat(sandcell, *lines):
    return sandcell("chat", stdin="\r\n".join(lines).encode())


@pytest.mark.parametrize("word", ["exit", "Quit", "退出", "結束"])
def test_a_goodbye_ends_the_chat(sandcell, model, word):
    assert chat(sandcell, "", word, "never asked").status == 0
    assert not model.requests


def test_reset_forgets_messages_and_variables_but_not_files(sandcell, model):
    model.script += [python("x = open('a', 'w').write('hi')"), "Kept.", python("x"), echo, python("x"), echo]
    run = chat(sandcell, "first", "second", "/reset", "third", "/files")
    assert "Result: 2\n" in run.out
    assert "NameError" in run.out
    assert "2 bytes  a\n" in run.out
    assert ["Kept." in str(request) for request in model.requests[2:]] == [True, True, False, False]
    assert [path.name for path in Path("sandcell-output").iterdir()] == ["a"]


@pytest.mark.parametrize("typed", ["销售 [1].csv", "'销售 [1].csv'", "销售\\ [1].csv", "*.csv"])
def test_add_takes_a_name_as_it_is_typed_or_dropped_and_tells_the_model(sandcell, model, typed):
    Path("销售 [1].csv").write_text("地区,金额\n北京,12\n")
    model.script += ["Hello.", "Seen."]
    assert chat(sandcell, "hi", f"/add {typed}", "And now?").status == 0
    assert ["北京" in str(request) for request in model.requests] == [False, True]
    assert not Path("sandcell-output").exists()


def test_mistakes_and_outages_do_not_end_the_chat(sandcell, model):
    model.script += [Fault(400), "Back."]
    run = chat(sandcell, "/add it's gone.csv", "/ad", "one", "/tmp/a is what?")
    assert (run.status, run.out, run.err.count("sandcell: error:")) == (1, "Back.\n", 3)


def test_a_session_at_a_terminal(terminal, model):
    waits = python("import time\nopen('a', 'w').write('new')\nprint('under', 'way')\ntime.sleep(25)")
    model.script += [
        python("x = 41; open('a', 'w').write('old'); open('b', 'w')"),
        "Kept.",
        waits,
        python("1"),
        python("x"),
        echo,
    ]
    user = terminal("chat", "--approve")

    user.type("记住 41\r")
    user.type("y\r", at="[e]dit:")
    user.type("wait\r")
    user.type("y\r", at="[e]dit:")
    user.see("│ under way")
    user.process.sendintr()  # Stops the step.
    user.type("again\r")
    user.type("\x03", at="[e]dit:")  # Stops the turn.
    user.type("\x03")  # Does nothing.
    user.type("\x1b[A\x1b[A\x1b[A\r")  # The first question, from the history.
    user.type("e\r", at="[e]dit:")
    user.type(" + 1\x1b\r", at="x")
    user.see("Result: 42")
    assert model.requests[-2]["messages"][-1]["content"].endswith("记住 41")

    user.type("unsent")
    user.process.kill(signal.SIGTERM)
    assert user.wait() == 143
    assert user.process.getecho()
    assert not user.screen.cursor.hidden
    assert "Traceback" not in user.text
    saved = {path.name: path.read_text() for path in Path("sandcell-output").iterdir()}
    assert saved == {"a": "old", "a-2": "new", "b": ""}
    assert Path("state/sandcell/history").stat().st_mode & 0o777 == 0o600


def test_markdown_is_drawn_at_a_terminal_and_left_alone_in_a_pipe(terminal, sandcell, model):
    model.script += ["**Oslo** leads.\n\n- one\n- two"] * 2
    assert chat(sandcell, "Who?").out == "**Oslo** leads.\n\n- one\n- two\n"
    user = terminal("chat")
    user.type("Who?\r")
    user.see("• two")
    assert "Oslo leads.\n\n • one\n • two" in user.text
    assert "**" not in user.text
