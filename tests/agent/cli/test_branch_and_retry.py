import json
import subprocess
import sys
from pathlib import Path

import pytest
from disks import SmallDisk
from scripted import Fault, call

from sandbox.agent.cli.record import chat_store

LOOK = "/python print('is', x, sorted(os.listdir()))"


def python(code):
    return call("python", code=code)


@pytest.fixture
def chat(sandcell):
    def chat(*lines, flags=(), **options):
        return sandcell("chat", *flags, stdin="\n".join(lines).encode(), **options)

    return chat


@pytest.fixture
def names(sandcell):
    def names():
        return [
            row["name"] for row in json.loads(sandcell("sessions", "--json", backend=None).out)["sessions"]
        ]

    return names


def send(process, *lines):
    """Types the lines, and waits until the chat has followed them."""
    print(*lines, "/files", sep="\n", file=process.stdin, flush=True)
    assert any("in all." in line for line in process.stdout)


def test_a_branch_has_the_past_and_the_old_chat_stays_as_it_was(chat, model, names, backend):
    model.script += [python("import os; x = 1"), "One.", python("x = 2; open('b', 'w').close()"), "Two."]
    model.script += ["Old.", "New."]
    run = chat("first", "/branch 'my idea'", "second", flags=["--name", "old"], backend=backend)
    assert run.status == 0 and "now my idea" in run.out and "--resume old" in run.out
    assert names() == ["my idea", "old"]
    assert "is 1 []" in chat(LOOK, "and?", flags=["--resume", "old"], backend=backend).out
    assert "is 2 ['b']" in chat(LOOK, "and?", flags=["--resume", "my idea"], backend=backend).out
    old, new = (str(request["messages"]) for request in model.requests[-2:])
    assert "One." in old and "Two." not in old
    assert "One." in new and "Two." in new and "Old." not in new and "new sandbox" not in old + new


@pytest.mark.parametrize(("gone", "left"), [("old", "new"), ("new", "old")])
def test_deleting_one_leaves_the_other_with_all_its_undo(chat, model, sandcell, gone, left):
    lines = (
        "/python import os; x = 1",
        "/python x = 2; open('f', 'w').close()",
        "/python x = 3",
        "/branch new",
    )
    chat(*lines, flags=["--name", "old"])
    assert sandcell("sessions", "delete", gone, backend=None).status == 0
    run = chat(LOOK, "/undo", "/undo", LOOK, "/undo", "/undo", LOOK, flags=["--resume", left])
    seen = [line.partition("│ ")[2] for line in run.out.splitlines() if "│ is" in line]
    assert seen == ["is 3 ['f']", "is 2 ['f']", "is 1 []"]
    assert run.err.splitlines()[0].endswith(f"resumed {left}")  # with no note of a loss


def test_the_live_session_goes_on_and_undo_passes_the_branch(chat, model):
    lines = "/python g = (n for n in range(9))", "/python next(g)", "/branch new", "/undo"
    assert "('at', 0)" in chat(*lines, "/python 'at', next(g)").out


def test_a_chat_in_which_nothing_was_said_is_kept_too(chat, model):
    Path("a.txt").write_text("shared")
    chat("/branch new", flags=["--name", "old", "-f", "a.txt"])
    assert all("a.txt" in chat("/files", flags=["--resume", name]).out for name in ("old", "new"))


def test_a_bad_or_taken_name_changes_nothing(chat, model, names):
    chat("/python x = 1", flags=["--name", "taken"])
    bad = [f"/branch {name}" for name in ("taken", "old", "open", "-x", "''", "a\x1bb", "n" * 201, "")]
    with chat_store().conversation("open").locked():
        run = chat("/python x = 2", *bad, "/python x += 1", flags=["--name", "old"])
    assert run.status == 1 and run.err.count("error:") == len(bad) and names() == ["old", "taken"]
    assert all(words in run.err for words in ("taken already", "another name", "open elsewhere", "printable"))
    assert "│ 1" in chat("/python x", flags=["--resume", "taken"]).out
    assert "│ 3" in chat("/python x", flags=["--resume", "old"]).out
    assert "not being kept" in chat("/branch new", flags=["--no-save"]).err


def test_on_a_full_disk_the_old_chat_goes_on_and_then_only_the_branch_is_held(chat, spawn, model, names):
    with SmallDisk("state") as disk:
        process = spawn("chat", "--name", "old")
        send(process, "/python x = 1", "/branch old")  # which waits for the save
        with disk.full():
            send(process, "/branch new")
            assert any("is full" in line for line in process.stderr) and names() == ["old"]
        send(process, "/python x = 2", "/branch new", "/python x = 3")
        assert "open elsewhere" in chat(flags=["--resume", "new"]).err
        assert "│ 2" in chat("/python x", flags=["--resume", "old"]).out
        process.communicate()
        assert "│ 3" in chat("/python x", flags=["--resume", "new"]).out


@pytest.mark.parametrize("is_after", [False, True])
def test_a_kill_leaves_a_whole_branch_or_none(chat, model, names, any_backend, is_after):
    program = f"""
import os, pathlib
from sandbox.agent.cli import main
def rename(path, target):
    if {is_after} or path.name != "copy":
        os.rename(path, target)
    if path.name == "copy":
        os.kill(os.getpid(), 9)
pathlib.Path.rename = rename
main(["chat", "--name", "old", "--backend", {any_backend!r}])
"""
    done = subprocess.run([sys.executable, "-c", program], input=b"/python x = 7\n/branch new\n")
    assert done.returncode == -9 and names() == (["new", "old"] if is_after else ["old"])
    assert "│ 7" in chat("/python x", *([] if is_after else ["/branch new"]), flags=["--resume", "old"]).out
    run = chat("/python x", flags=["--resume", "new"])
    assert "│ 7" in run.out and "gone" not in run.err


@pytest.mark.parametrize("flags", [[], ["--no-save"]])
def test_retry_asks_again_from_the_same_messages_variables_and_files(chat, model, flags):
    Path("a.txt").write_text("shared")
    step = "x += 1; print('is', x, os.listdir()); os.remove('a.txt')"
    model.script += [python(step), "One.", python(step), "Two.", python(step), "Two."]
    run = chat("/python import os; x = 0", "/add a.txt", "/tmp/a 是什么?", "/retry", "/retry", flags=flags)
    assert run.status == 0 and run.out.count("is 1 ['a.txt']") == 3
    assert model.requests[0]["messages"] == model.requests[2]["messages"] == model.requests[4]["messages"]
    assert run.err.count("the same as before") == 1


@pytest.mark.parametrize(("own", "retried"), [(0, 0.7), (0.2, 0.2)])
def test_a_greedy_model_samples_for_the_retry_alone(chat, model, own, retried):
    model.script += ["One.", "Two.", "Three."]
    chat("question", "/retry", "next", flags=["--extra-body", json.dumps({"temperature": own})])
    assert [request["temperature"] for request in model.requests] == [own, retried, own]


def test_retry_follows_a_failure_and_a_resume(chat, model):
    model.script += [Fault(400), "Fine."]
    chat("question")
    assert "Fine." in chat("/retry", flags=["--resume"]).out
    assert model.requests[0]["messages"] == model.requests[1]["messages"]


def test_retry_with_no_question_says_so_and_undoes_nothing(chat, model):
    model.script += ["One."]
    run = chat("/retry", "question", "/python x = 5", "/retry", "/python x", "/reset", "/retry")
    assert run.err.count("no question to ask again") == 2 and "no question, but /python x = 5" in run.err
    assert "│ 5" in run.out and len(model.requests) == 1


def test_at_a_terminal_with_python_that_the_model_sends_to_the_shell(terminal, model, names):
    Path("a.py").write_text("import sys\nprint('got', sys.argv[1])\n")
    model.script += [call("terminal", command="python a.py one"), "First answer."]
    model.script += [call("terminal", command="python a.py two"), "Second answer."]
    chat = terminal("chat", "--name", "old", "--approve", "-f", "a.py")
    chat.type("question\r")
    chat.see("python needs your approval")
    chat.see("print('got', sys.argv[1])")
    chat.type("y\r", at="[e]dit:")
    chat.see("got one")
    chat.type("/branch new\r")
    chat.type("/retry\r")
    chat.type("y\r", at="[e]dit:")
    chat.see("got two")
    chat.type("exit\r")
    assert chat.wait() == 0 and chat.text.endswith("sandcell chat --resume new")
    records = {name: chat_store().conversation(name).read_record() for name in names()}
    assert b"First answer." in records["old"] and b"Second answer." not in records["old"]
    assert b"Second answer." in records["new"] and b"First answer." not in records["new"]
