import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from disks import damage_block
from scripted import Fault, call
from stateful.guests import descendants, parents
from support import CASES, eventually
from wheels import make_wheel

from sandbox import Policy
from sandbox.agent.cli.arguments import parse
from sandbox.agent.cli.changes import changes, shares_of
from sandbox.agent.cli.workspace import boundary_options
from sandbox.guest.linux import processes


def python(code):
    return call("python", code=code)


@pytest.fixture
def chat(sandcell):
    def chat(*lines, flags=(), **options):
        return sandcell("chat", *flags, stdin="\n".join(lines).encode(), **options)

    return chat


@pytest.fixture
def sessions(sandcell):
    return lambda *words: sandcell("sessions", *words, backend=None)


def test_undo_takes_back_messages_variables_and_files_turn_by_turn(chat, model, backend):
    Path("a.txt").write_text("shared")
    model.script += [
        python("x = [1]"),
        "One.",
        python("import os; x.append(2); os.remove('a.txt'); open('b', 'w')"),
        "Two.",
        "Three.",
    ]
    look = "/python print('is', x, open('a.txt').read())"
    run = chat(
        "first",
        "second",
        "/undo",
        look,
        "third",
        "/undo",
        "/undo",
        "/undo",
        "/files",
        "/python x",
        flags=["-f", "a.txt"],
        backend=backend,
    )
    assert "Took back: second" in run.out and "is [1] shared" in run.out
    assert "1 in all." in run.out and "NameError" in run.out
    last = str(model.requests[-1]["messages"])
    assert "One." in last and "is [1] shared" in last and "Two." not in last and "new sandbox" not in last
    assert os.listdir("sandcell-output") == ["b"]


def test_with_no_save_undo_is_exact_and_nothing_is_kept(chat, model):
    lines = (
        "/python g = (n for n in range(9))",
        "/python next(g)",
        "/python next(g)",
        "/undo",
        "/undo",
        "/python 'at', next(g)",
    )
    assert "('at', 0)" in chat(*lines, flags=["--no-save"]).out
    assert "nothing to undo" in chat("/undo", flags=["--no-save"]).err
    assert not Path("state").exists()


def test_a_failed_question_can_be_taken_back(chat, model):
    model.script += [Fault(400), "Fine."]
    chat("bad question", "/undo", "good")
    assert "bad question" not in str(model.requests[-1])


def test_a_chat_comes_back_whole_and_its_requests_go_on_growing(chat, model, sessions):
    Path("a.txt").write_text("shared")
    model.script += [
        python("x = 41; open('made', 'w').write('!')"),
        "Kept.",
        python("print(x + 1, open('made').read(), open('a.txt').read())"),
        "Yes.",
    ]
    chat("/limits timeout 7", "remember", flags=["-f", "a.txt", "--name", "../mine"])
    chat("/python y = 1")
    chat("/files")
    listed = json.loads(sessions("--json").out)["sessions"]
    assert [(each["questions"], each["first"]) for each in listed] == [(0, ""), (1, "remember")]
    assert "│ 1" in chat("/python y", flags=["--resume"]).out
    os.remove("a.txt")
    run = chat("and now?", "/undo", "/undo", "/python x", flags=["--resume", "../mine"])
    assert "42 ! shared" in run.out and "NameError" in run.out
    before, after = (request["messages"] for request in model.requests[1:3])
    assert after[: len(before)] == before and "new sandbox" not in str(after) and "7 s" in after[0]["content"]
    assert os.listdir("sandcell-output") == ["made"]
    assert "../mine" in sessions().out
    assert sessions("delete", *(each["name"] for each in listed)).status == 0
    assert sessions().out == "" and not os.listdir("state/sandcell/chats/blocks")


def test_a_mistaken_name_is_an_error_that_changes_nothing(chat, model, sessions):
    assert "no chat has been kept" in chat(flags=["--resume"]).err
    chat("/python x = 1", flags=["--name", "a"])
    assert "--resume a" in chat("/python x = 2", flags=["--name", "a"]).err
    assert "no chat named b" in chat(flags=["--resume", "b"]).err
    assert "no chat named b" in sessions("delete", "a", "b").err
    assert "│ 1" in chat("/python x", flags=["--resume", "a"]).out


def test_a_chat_is_open_in_one_place_and_survives_a_kill(chat, spawn, model, sessions):
    process = spawn("chat", "--name", "a")
    print("/python x = 5\n/python print('second', 'line')", file=process.stdin, flush=True)
    assert any("second line" in line for line in process.stdout)
    assert "open elsewhere" in chat(flags=["--resume", "a"]).err
    assert sessions("delete", "a").status == 125
    process.kill()
    process.wait()
    assert "│ 5" in chat("/python x", flags=["--resume"]).out


def test_a_chat_whose_state_is_lost_tells_the_model(chat, model):
    model.script += [python("x = 1"), "Kept.", "Hm."]
    chat("remember")
    shutil.rmtree("state/sandcell/chats/blocks")
    assert "only its messages" in chat("and?", flags=["--resume"]).err
    assert "new sandbox" in model.requests[-1]["messages"][-1]["content"]


def test_a_chat_of_format_1_resumes(chat, model):
    shutil.unpack_archive(CASES / "chats-1.tar.gz", "state/sandcell/chats", filter="data")
    model.script += [python("sum(prices)"), "Done."]
    assert "│ 42" in chat("Add them up.", flags=["--resume", "kept"]).out
    assert "prices = [12, 30]" in str(model.requests[0])


def test_a_limit_changes_and_the_variables_stay(chat, model):
    run = chat(
        "/python x = 5; g = (n for n in [])",
        "/limits timeout=0.2",
        "/python import time; time.sleep(9)",
        "/python x",
        "/limits memory 1",
        "/limits disk_mb 0",
    )
    assert "time limit of 0.2" in run.out and "│ 5" in run.out
    assert "without these variables: g (TypeError" in run.err and run.err.count("error:") == 2


def test_ones_own_line_needs_no_second_yes_and_still_meets_the_policy(chat, model):
    out = chat("/shell echo hi", "/shell rm x", flags=["--approve"]).out
    assert "│ hi" in out and "denied" in out


def test_the_flags_for_libraries_and_the_shell_reach_the_sandbox():
    options = boundary_options(parse(["shell", "ls", "--with", "a", "--with", "b>=1", "--allow-tests"]))
    assert options["packages"] == ["a", "b>=1"]
    assert (
        options["policy"].check("python -m pytest -q").allowed
        and not Policy().check("python -m pytest").allowed
    )


@pytest.fixture
def project():
    for name in (
        "app/a.txt",
        "app/gone.txt",
        "app/edited.txt",
        "app/.env",
        "app/.git/HEAD",
        "app/sub/b.txt",
        "outside/keep",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old\n")
    Path("app/link.txt").symlink_to("a.txt")
    Path("app/a.txt").chmod(0o750)


WORK = (
    "import os, pathlib; os.remove('app/gone.txt'); os.mkdir('app/out'); "
    "[pathlib.Path(n).write_text('new\\x1b\\n') for n in 'app/a.txt app/edited.txt app/.env app/.git/HEAD app/.git/x "
    "app/link.txt app/sub/b.txt app/out/keep2 app/new.txt app/taken.txt top.txt'.split()]"
)


def test_only_safe_changes_can_be_applied(project, box):
    shares = shares_of(["app"], 10)
    box.add("app")
    assert changes(box, shares, []) == [] and box.python(WORK).ok
    Path("app/edited.txt").write_text("mine\n")
    Path("app/taken.txt").write_text("mine\n")
    Path("app/out").symlink_to("../outside")
    Path("app/sub").rename("outside/sub")
    Path("app/sub").symlink_to("../outside/sub")
    found = changes(box, shares, [])
    assert {change.path: change.kind for change in found if not change.conflict()} == {
        "app/a.txt": "changed",
        "app/gone.txt": "deleted",
        "app/new.txt": "new",
    }
    for change in found:
        if not change.conflict():
            change.apply()
    now = {
        str(path): path.read_text()
        for top in ("app", "outside")
        for path in Path(top).rglob("*")
        if path.is_file() and not path.is_symlink()
    }
    assert {name for name, text in now.items() if text == "new\x1b\n"} == {"app/a.txt", "app/new.txt"}
    assert "app/gone.txt" not in now and now["app/.env"] == "old\n"
    assert Path("app/a.txt").stat().st_mode & 0o777 == 0o750
    assert all(change.conflict() for change in changes(box, shares, []))


def test_diff_shows_the_changes_and_a_piped_yes_applies_none(project, chat, model):
    run = chat(
        "/diff",
        f"/python {WORK}",
        "/diff app/a.txt app/gone*",
        "/apply",
        "/diff nothing",
        flags=["-f", "app"],
    )
    assert run.out.startswith("Nothing has changed.")
    assert "changed: app/a.txt\n@@ -1 +1 @@\n-old\n+new\\x1b\ndeleted: app/gone.txt\n" in run.out
    assert "no terminal" in run.err and "nothing named nothing" in run.err
    assert Path("app/a.txt").read_text() == "old\n"


def test_diff_takes_no_link_for_the_unchanged_file_that_it_leads_to(project, chat, model):
    swap = "/python import os; os.rename('app/a.txt', 'app/b.txt'); os.symlink('b.txt', 'app/a.txt')"
    run = chat(swap, "/diff", flags=["-f", "app"])
    assert "left out app/a.txt" in run.err and "new: app/b.txt" in run.out and "gone.txt" not in run.out


def test_apply_writes_what_was_chosen_after_a_yes(project, terminal, model):
    user = terminal("chat", "-f", "app")
    user.type(f"/python {WORK}\r")
    user.type("/apply app/a.txt app/new.txt\r")
    user.type("\r", at="[N]o:")
    user.see("Nothing was applied.")
    assert not Path("app/new.txt").exists()
    user.type("/apply app/a.txt app/new.txt\r")
    user.see("write  ")
    user.type("y\r", at="[N]o:")
    user.see("Applied 2 of 2.")
    assert Path("app/a.txt").read_text() == Path("app/new.txt").read_text() == "new\x1b\n"
    user.type("exit\r")
    assert user.wait() == 0 and "sandcell chat --resume 2" in user.text
    assert Path("app/gone.txt").exists()


def test_an_export_runs_again_on_copies_and_leaves_out_what_never_ran(chat, model, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    Path("data").mkdir()
    Path("data/n.txt").write_text("20")
    model.script += [
        python("```python\nimport os\nn = int(open('data/n.txt').read()); 1 / 0\n```"),
        python("!touch never"),
        call("terminal", command="rm -r data"),
        call("terminal", command="cd data"),
        call("terminal", command="cat n.txt"),
        python("import asyncio\nawait asyncio.sleep(0); n += 1"),
        python("import time; n = 0\nwhile True: time.sleep(1)"),
        "It is <b>21</b>.\rraise SystemExit",
    ]
    lines = (
        "Read it.",
        "/python n = 21",
        "/python n = 0",
        "/undo",
        "/python os.remove('data/n.txt')",
        "/python n * 2",
    )
    run = chat(
        *lines,
        "/export a.ipynb",
        "/export a.py",
        "/export a.py",
        "/export a.txt",
        flags=["-f", "data", "--timeout", "1"],
    )
    assert run.err.count("error:") == 2
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = subprocess.run([sys.executable, "a.py"], capture_output=True, text=True, timeout=60, check=True)
    assert script.stdout == "2042\n" and "ZeroDivisionError" in script.stderr
    nbformat.validate(notebook := nbformat.read("a.ipynb", as_version=4))
    nbclient.NotebookClient(notebook, timeout=60).execute()
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "42"
    assert Path("data/n.txt").exists() and not list(tmp_path.rglob("never"))


def test_install_keeps_the_variables_and_lasts_and_a_failure_changes_nothing(
    chat, model, monkeypatch, tmp_path
):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
        "UV_NO_CONFIG": "1",
    }
    for name, value in (settings | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    make_wheel(tmp_path, "demo", "1.5")
    use = "/python import demo; print(x, demo.VERSION)"
    run = chat("/python x = 5", "/install absent", "/install --index-url x", "/install demo", use)
    assert "│ 5 1.5" in run.out and run.err.count("sandcell: error:") == 2
    assert "│ 5 1.5" in chat(use, flags=["--resume"]).out


def kill_the_guest(chat_process):
    pids = descendants(chat_process.pid)
    processes.kill(pids)
    assert eventually(lambda: not pids & set(parents()))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_guest_that_dies_in_a_resumed_chat_deletes_nothing(
    project, chat, spawn, model, is_damaged, any_backend
):
    if any_backend == "docker":
        pytest.skip("it finds the guest among the chat's processes")
    chat("/python x = 5", flags=["-f", "app"])
    process = spawn("chat", "--resume")
    print("/files", file=process.stdin, flush=True)
    assert any("in all" in line for line in process.stdout)
    if is_damaged:
        time.sleep(0.5)
        for block in Path("state/sandcell/chats/blocks").iterdir():
            block.write_bytes(b"rot")
    kill_the_guest(process)
    out, err = process.communicate("/diff\n/apply\n/python x\n")
    assert "Nothing has changed" in out and "nothing to apply" in out, out
    assert "damaged" in err if is_damaged else "came back" in err and "│ 5" in out


def test_a_resumed_chat_tells_of_files_that_changed_on_the_host(project, chat, model):
    model.script.append("Hm.")
    chat("/python open('made', 'w').close()", flags=["-f", "app", "--output", "app/out"])
    assert "changed" not in chat("/files", flags=["--resume", "--output", "app/out"]).err
    Path("app/edited.txt").write_text("newer\n")
    Path("app/gone.txt").unlink()
    Path("app/sub/new.txt").write_text("")
    named = '"app/edited.txt", "app/gone.txt", "app/sub/new.txt".'
    assert named in chat("and?", flags=["--resume", "--output", "app/out"]).err
    assert any(named in message["content"] for message in model.requests[0]["messages"])


def test_a_chat_whose_latest_state_is_damaged_goes_on_from_the_one_before_and_says_so(chat, model):
    chat("/python x = 1", "/python x = 2; open('f', 'w').write('latest')")
    damage_block("state/sandcell/chats", b"latest")
    run = chat("/python x", flags=["--resume"])
    assert "│ 1" in run.out and 'as they were before this turn: "/python x = 2' in run.err


def test_a_chat_that_cannot_be_kept_says_so_and_fails(chat, model):
    run = chat("/python x = 1", "/python import os; x = os.urandom(2 << 20)", flags=["--store-mb", "1"])
    assert run.status == 1 and "latest turn is not kept" in run.err
    run = chat("/python x", flags=["--resume"])
    assert "│ 1" in run.out and "gone: python `import os" in run.err


def test_a_refresh_that_a_dead_guest_lost_is_not_offered_as_a_change(project, spawn, model, any_backend):
    if any_backend == "docker":
        pytest.skip("it finds the guest among the chat's processes")
    process = spawn("chat", "-f", "app", "--store-mb", "1")
    print("/python import os\n/python x = os.urandom(2 << 20)\n/files", file=process.stdin, flush=True)
    assert any("in all" in line for line in process.stdout)
    Path("app/edited.txt").write_text("my new work\n")
    print("/add app", file=process.stdin, flush=True)
    assert any("Added" in line for line in process.stdout)
    kill_the_guest(process)
    out, err = process.communicate("/diff\n")
    assert "Nothing has changed" in out and "gone" in err, out
