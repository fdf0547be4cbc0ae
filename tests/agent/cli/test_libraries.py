"""The model asks for a library, and only a person's yes adds it."""

import re

import pytest
from scripted import call
from wheels import make_wheel, only_source

from sandbox.agent.cli import approval, conversation, libraries
from sandbox.agent.cli.libraries import read_request


@pytest.fixture
def index(tmp_path):
    with only_source(tmp_path / "wheels", tmp_path / "cache") as folder:
        make_wheel(folder, "demo", "1.5")
        yield folder


def results(model):
    return [each["content"] for each in model.requests[-1]["messages"] if each["role"] == "tool"]


def test_a_yes_adds_it_for_good_and_a_no_is_not_asked_twice(sandcell, model, index, monkeypatch):
    model.script += [
        call("python", code="numbers = (n for n in range(9)); import demo"),
        call("terminal", command="pip install other"),
        call("terminal", command="pip install other"),
        call("terminal", command="pip install -q demo && echo then"),
        call("python", code="print(demo := __import__('demo').VERSION, next(numbers))"),
        "All done.",
    ]
    answers = [False, True]
    for module in libraries, conversation:
        monkeypatch.setattr(module, "has_terminal", lambda: True)
    monkeypatch.setattr(approval, "confirm", lambda question: answers.pop(0))
    run = sandcell("chat", stdin=b"Go\n/undo\n/python import demo; print('still', demo.VERSION)")
    assert re.findall("asks for a library: (.*)", run.err) == ["other", "demo"] and "still 1.5" in run.out
    missing, no, no_again, yes, used = results(model)
    assert "`pip install NAME`" in missing and "did not agree" in no and "did not agree" in no_again
    assert "Installed demo.\nthen" in yes and "1.5 0" in used
    assert "kept 1.5" in sandcell("chat", "--resume", stdin=b"/python print('kept', demo.VERSION)").out


def test_with_nobody_to_ask_nothing_is_fetched(sandcell, model, index, tmp_path):
    model.script += [call("python", code="!pip install demo"), call("python", code="import demo"), "No."]
    run = sandcell("chat", "--shell", "all", stdin=b"Go")
    assert "the answer is no" in run.err and "ModuleNotFoundError" in results(model)[1]
    assert not (tmp_path / "cache/sandcell/packages").exists()


def test_only_plain_names_are_a_request():
    assert read_request("python -m pip install -U 'A_b[x]>=1' c 2>&1 | tail -1") == (["a-b[x]>=1", "c"], "")
    assert read_request("%pip install a\nimport a") == (["a"], "import a")
    others = [
        "-i http://x a",
        "--index-url=x a",
        "-r r.txt",
        ".",
        "a.whl",
        "a@http://x",
        "$(id)",
        "a\x1b[2K",
        "ａ",
        "-q",
        "'a",
    ]
    assert not any(read_request(f"pip install {each}") for each in others)
