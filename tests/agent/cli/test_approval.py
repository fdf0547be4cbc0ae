from pathlib import Path

import pytest

QUESTION = "[e]dit:"


@pytest.mark.parametrize(
    ("keys", "status"), [("y\r", 0), ("n\r", 126), ("\r", 126), ("\x04", 126), ("\x03", 130)]
)
def test_only_yes_runs_the_code(terminal, keys, status):
    user = terminal("python", "open('ran', 'w').close()", "--approve")
    user.type(keys, at=QUESTION)
    assert user.wait() == status
    assert Path("sandcell-output/ran").exists() == (status == 0)


def test_a_yes_typed_before_the_question_does_not_count(terminal):
    user = terminal("python", "6 * 7", "--approve")
    user.process.send("y\r")
    user.type("n\r", at=QUESTION)
    assert user.wait() == 126


def test_an_edit_runs_in_place_of_the_code(terminal):
    user = terminal("python", "6 * 7", "--approve")
    user.type("e\r", at=QUESTION)
    user.type("0\x1b\r", at="6 * 7")
    assert user.wait() == 0
    assert user.text.endswith("\n420")


def test_an_edited_command_meets_the_policy_again(terminal):
    Path("policy.toml").write_text('ask = ["ls"]')
    user = terminal("shell", "ls", "--policy", "policy.toml")
    user.type("e\r", at=QUESTION)
    user.type("; rm x\x1b\r", at="ls")
    assert user.wait() == 126


def test_nothing_in_the_code_can_hide_from_the_prompt(terminal):
    code = f"# note\rfirst()\nx = '\x1b[2K[bold]\u202e\u200b'\ny\ufe00 = 1{' ' * 200}; last()"
    user = terminal("python", code, "--approve")
    user.see(QUESTION)
    assert "1 # note\\r\n  2 first()\n  3 x = '\\x1b[2K[bold]\\u202e\\u200b'\n" in user.text
    assert "; last()" in user.text
    assert "5 invisible characters" in user.text
