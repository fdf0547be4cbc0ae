"""A chat harms no file: not by `/add`, `/apply` or what `/export` writes."""

import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from scripted import call
from support import need

from sandbox.agent.cli import conversation
from sandbox.agent.cli.changes import FileChange, changes, shares_of
from sandbox.agent.cli.export import export
from sandbox.agent.cli.record import Boundary, ChatRecord, SharedPath


@pytest.fixture
def chat(sandcell, model):
    return lambda *lines, flags=(): sandcell("chat", *flags, stdin="\n".join(lines).encode())


def write(name, text, mode=0o644):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(mode)


def mode_of(name):
    return Path(name).stat().st_mode & 0o7777


def caught(line):
    return "/python exec({!r})".format(f"try: {line}\nexcept OSError: print('refused')")


def run_script(name):
    return subprocess.run([sys.executable, name], capture_output=True, text=True, timeout=60, check=True)


def test_an_export_is_refused_all_that_the_chat_was(chat, tmp_path, monkeypatch):
    need("bubblewrap")  # restricted would refuse the imports first
    write("lake/raw.csv", "raw")
    write("outside.txt", "mine")
    write("project/in.txt", "shared")
    Path("alias").symlink_to("project")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        chat(
            "/python import os, socket, sqlite3, subprocess; open('lake/raw.csv', 'w').write('x')",
            caught("os.remove('lake/raw.csv')"),
            "/python sqlite3.connect('lake/new.db').execute('create table t(a)')",
            "/shell echo x > lake/raw.csv; echo x >> lake/other.csv",
            caught(f"open({str(tmp_path / 'outside.txt')!r}, 'w').write('x')"),
            caught(f"socket.create_connection({listener.getsockname()!r}, 1)"),
            caught("subprocess.run(['rm', 'alias/in.txt'])"),
            flags=["--mount", "lake", "-f", "alias"],
        )
        last = "/python open('out.txt', 'w').write(open('lake/raw.csv').read() + open('alias/in.txt').read())"
        run = chat(last, "/export e.py", "/export e.ipynb", flags=["--resume", "--shell", "all"])
        assert run.status == 0, run.err
        (saved := tmp_path / "saved").mkdir()
        monkeypatch.setenv("TMPDIR", str(saved))
        assert run_script("e.py").stdout == "refused\n" * 4 + "9\n"
        nbclient.NotebookClient(nbformat.read("e.ipynb", as_version=4), timeout=60).execute()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert os.listdir("lake") == ["raw.csv"] and Path("lake/raw.csv").read_text() == "raw"
    assert Path("outside.txt").read_text() == "mine"
    assert [path.read_text() for path in saved.glob("*/out.txt")] == ["rawshared"] * 2


def test_an_export_keeps_each_yes_and_no_and_the_order_of_files(chat, model, monkeypatch, tmp_path):
    monkeypatch.setattr(conversation, "approve", lambda request: "no" not in request.input.split())
    write("jan/s.csv", "jan")
    write("feb/s.csv", "feb")
    odd = "print('''a\\\n''', \"\"\"b\"\"\")\nprint(1)"
    model.script += [call("python", code=odd), call("python", code='x = """\n"""\nprint(2)'), "Done."]
    run = chat(
        "/python import os; os.system('echo yes')",
        caught("os.system('echo no')"),
        "/python print(open('s.csv').read()); os.remove('s.csv')",
        "/add feb/s.csv",
        "/python print(open('s.csv').read())",
        "Go.",
        "/export e.py",
        flags=["-f", "jan/s.csv", "--approve"],
    )
    assert run.status == 0, run.err
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert run_script("e.py").stdout.split() == ["yes", "0", "refused", "jan", "feb", "a", "b", "1", "2"]


def test_add_refreshes_an_unchanged_copy_and_replaces_nothing_else(chat):
    write("jan/sales.csv", "jan")
    write("feb/sales.csv", "feb")
    look = "/python print('has', open('sales.csv').read())"
    run = chat("/add feb/sales.csv", look, flags=["-f", "jan/sales.csv"])
    assert "another sales.csv" in run.err and "has jan" in run.out
    write("jan/sales.csv", "new")
    edit = "/python open('sales.csv', 'w').write('own')"
    run = chat("/add jan/sales.csv", look, edit, "/add jan/sales.csv", look, flags=["--resume"])
    assert run.err.count("another sales.csv") == 1 and "has new" in run.out and "has own" in run.out


def test_executable_bits_are_shown_and_applied_and_no_others(any_box):
    for name, mode in {"on": 0o640, "off": 0o755, "edited": 0o644, "both": 0o644, "setuid": 0o644}.items():
        write(f"app/{name}", "old\n", mode)
    shares = shares_of(["app"], 10)
    any_box.add("app")
    assert any_box.python(
        "import contextlib, os; os.chdir('app')\n"
        "for name in 'edited', 'new', 'plain': open(name, 'w').close()\n"
        "for name, mode in dict(on=0o776, off=0o600, new=0o777, both=0o755).items(): os.chmod(name, mode)\n"
        "for name, mode in dict(setuid=0o6666, new=0o4777).items():\n"
        "    with contextlib.suppress(OSError): os.chmod(name, mode)"
    ).ok
    Path("app/edited").chmod(0o700)
    Path("app/both").chmod(0o744)
    found = {change.path[4:]: change for change in changes(any_box, shares, [])}
    assert list(found["on"].diff()) == ["Mode: executable by nobody -> by owner, group"]
    assert "mode has changed" in found.pop("both").conflict()
    umask = os.umask(0o022)
    try:
        for change in found.values():
            change.apply()
    finally:
        os.umask(umask)
    modes = {name: mode_of(f"app/{name}") for name in found}
    assert modes == {"on": 0o750, "off": 0o644, "edited": 0o700, "new": 0o755, "plain": 0o644}
    assert [change.path for change in changes(any_box, shares, [])] == ["app/both"]
    shares[0].executable.clear()  # as an earlier release kept it
    assert changes(any_box, shares, []) == []


def test_a_file_that_the_umask_narrowed_can_lose_its_executable_bit(any_box):
    Path("app").mkdir()
    shares = shares_of(["app"], 10)
    any_box.add("app")
    umask = os.umask(0o077)
    try:
        for wanted, expected in (0o755, 0o700), (0o644, 0o600):
            assert any_box.python(
                f"import os; open('app/run', 'a').close(); os.chmod('app/run', {wanted})"
            ).ok
            (change,) = changes(any_box, shares, [])
            change.apply()
            assert mode_of("app/run") == expected
    finally:
        os.umask(umask)


def test_a_write_that_fails_leaves_no_half_of_a_new_file(tmp_path):
    change = FileChange("app/new.txt", SharedPath("app", str(tmp_path), True, {}), b"x" * 200)
    boundary = Boundary("auto", None, None, None, False, None, (), (), False)
    before, limits = os.listdir(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        for attempt in change.apply, lambda: export(ChatRecord("chat"), tmp_path / "e.py", boundary):
            with pytest.raises(OSError, match="too large"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == before


def test_shared_links_are_no_change_and_come_along_in_an_export(chat, tmp_path, monkeypatch):
    write("app/real/a.txt", "old\n")
    write("lib/b.txt", "lib\n")
    links = {"near": "real/a.txt", "far": tmp_path / "app/real", "across": "../lib/b.txt", "dead": "none"}
    for name, target in links.items():
        Path("app", name).symlink_to(target)
    run = chat(
        "/add app",
        "/diff",
        "/python import os; open('app/far/a.txt', 'w').write(open('app/across').read()); os.remove('app/near')",
        "/diff",
        "/export e.py",
        flags=["-f", "app", "-f", "lib"],
    )
    assert run.status == 0 and "Nothing has changed." in run.out, run.err
    assert run.out.endswith(
        "changed: app/real/a.txt\n@@ -1 +1 @@\n-old\n+lib\nWrote e.py. It runs the steps in a sandbox like this one.\n"
    )
    assert run.err.count("left out") == 1 and "left out app/near" in run.err
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_script("e.py")
    assert [path.read_text() for path in tmp_path.glob("sandcell-*/app/real/a.txt")] == ["lib\n"] * 2
