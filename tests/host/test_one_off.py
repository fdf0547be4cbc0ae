"""`Sandbox.run`, and the methods on paths that follow links."""

import errno
import json

import pytest
from serving import Served
from support import need

from sandbox import FileStat, Limits, Policy, Sandbox, SessionLost, SessionNotFound

WHOLE = Policy(allow=["*"])


def test_a_command_has_its_own_folder_and_variables_and_exact_output(backend):
    with Sandbox(backend, policy=WHOLE, limits=Limits(output_chars=100)) as box:
        box.shell("mkdir a 'b c'; cd a; export kept=1")
        done = box.run('echo "$PWD ${kept-none} $x"; cd ..; export x=2', cwd="b c", env={"x": "'$(y)\n"})
        assert done.stdout.decode() == f"{box.workspace}/b c none '$(y)\n\n"
        assert box.shell('echo "$PWD $kept ${x-none}"').stdout == f"{box.workspace}/a 1 none\n"
        data = bytes(range(256)) * 4000
        done = box.run("cat; printf '\\377\\r' >&2; exit 3", stdin=data)
        assert (done.exit_code, done.stdout, done.stderr, done.is_cut) == (3, data, b"\xff\r", False)
        missing = box.run(["touch", "x"], cwd="nowhere")
        assert missing.exit_code == 126 and b"nowhere" in missing.stderr and not box.exists("x")


def test_words_stay_words(any_backend):
    with Sandbox(any_backend, policy=WHOLE) as box:
        long = ("é" * 999 + "'") * 200
        words = ["*", "$HOME", "a b", "", "'", "~", "{a,b}", "#"]
        assert box.run(["printf", "%s\\n", *words]).stdout.decode().splitlines() == words
        assert [box.run([first]).exit_code for first in ("a=b", "if", "job start ls")] == [127] * 3
        assert box.run(["printf", "%s", long]).stdout.decode() == long
        box.shell("kept=1")
        assert box.shell(f": {'é' * 90_000}; echo $kept $#").stdout == "1 0\n"


def test_output_past_the_limit_stops_the_command_and_a_job_keeps_text(any_backend):
    with Sandbox(any_backend, policy=WHOLE) as box:
        done = box.run("head -c 20M /dev/zero; head -c 20M /dev/zero >&2")
        assert done.is_cut and not done.ok and len(done.stdout) + len(done.stderr) == 32 << 20
        assert box.run("(until [ -e go ]; do sleep .02; done; echo later) & echo now").stdout == b"now\n"
        (job,) = box.jobs()
        box.write_file("go", "")
        assert job.wait(20) == 0 and job.read() == "later\n"


def test_variables_and_folders_are_no_way_round_the_allow_list(backend):
    with Sandbox(backend, policy=Policy(also=["id *"])) as box:
        box.write_file("hook", "echo > canary")
        for name in (
            "PATH",
            "BASH_ENV",
            "ENV",
            "LD_PRELOAD",
            "GCONV_PATH",
            "GIT_PAGER",
            "TAR_OPTIONS",
            "HOME",
            "LANG",
        ):
            for command in ["ls"], ["id"], "ls":
                assert box.run(command, env={name: f"{box.workspace}/hook"}).status == "denied", name
        assert box.run(["date", "-d@0", "+%H"], env={"TZ": "UTC-3"}).stdout == b"03\n"
        assert box.run(["ls"], env={"TZ": "x; touch canary"}).stdout == b"hook\n"
        for cwd in "/usr", "..", "x; touch canary":
            done = box.run(["ls"], cwd=cwd)
            assert (done.exit_code, done.stdout) == (126, b"")
        assert box.run(["touch", "canary"]).status == "denied" and not box.exists("canary")


def test_a_person_and_the_log_see_the_folder_and_the_variables(any_backend, tmp_path):
    asked = []
    with Sandbox(any_backend, audit=tmp_path / "log", approve_all=True, approve=asked.append) as box:
        assert box.run(["ls", "a b"], cwd="sub", env={"TZ": "UTC"}).status == "denied"
        text = "cd -- ./sub || exit 126; export TZ=UTC || exit 126; ls 'a b'"
    assert [each.input for each in asked] == [text] == [json.loads((tmp_path / "log").read_text())["input"]]


def test_a_mistaken_argument_is_named(any_box):
    for error, match, command, env in [
        (ValueError, "no words", [], None),
        (TypeError, "list of words", ["ls", 1], None),
        (ValueError, "not a variable's name", "ls", {"a;b": ""}),
        (TypeError, "'TZ' has int", "ls", {"TZ": 1}),
    ]:
        with pytest.raises(error, match=match):
            any_box.run(command, env=env)


def test_paths_follow_links_as_a_command_does(backend):
    with Sandbox(backend, policy=WHOLE) as box:
        top = box.workspace
        box.run(
            "mkdir -p a/b; ln -s a/b link; ln -s gone dangling; mkfifo pipe; printf 12345 > a/f; chmod 750 a/f"
        )
        assert box.list_dir() == [
            FileStat(f"{top}/{name}", is_dir, None)
            for name, is_dir in [("a", True), ("dangling", False), ("link", True), ("pipe", False)]
        ]
        assert box.stat("link/../f").size == 5 and box.realpath("link/../new") == f"{top}/a/new"
        assert not any(map(box.exists, ["dangling", "a/f/x", "nothing"])) and box.exists("pipe")
        box.write_file("link/big", big := bytes(range(256)) * 40_000, follow_links=True)
        assert box.read_file("a/b/big") == big == box.read_file("link/big", follow_links=True)
        assert box.read_file("link/../f", head=2, follow_links=True) == b"12"
        assert box.read_file("/usr/bin/env", head=4, follow_links=True) == b"\x7fELF"
        for work in (
            lambda: box.read_file("link/big"),
            lambda: box.write_file("/usr/x", "", follow_links=True),
        ):
            with pytest.raises(OSError):
                work()
        box.copy("a", "new/copy")
        temporary = box.run("printf %s $TMPDIR").stdout.decode()
        box.move("new/copy", f"{temporary}/moved")
        assert box.run("stat -c %a $TMPDIR/moved/f; ls new").stdout == b"750\n"
        box.remove("link/")
        assert box.exists("a/b/big") and not box.exists("link")


def test_the_workspace_cannot_be_removed_or_moved_by_any_name(any_backend):
    with Sandbox(any_backend, policy=WHOLE) as box:
        box.run("mkdir a; ln -s .. up")
        for path in ".", "a/..", "", f"up/{box.workspace.rpartition('/')[2]}":
            for work in box.remove, lambda path: box.move(path, "/tmp/x"):
                with pytest.raises(ValueError):
                    work(path)
        with pytest.raises(ValueError):
            box.copy("a", "a/inner")
        with pytest.raises(FileNotFoundError, match="nothing"):
            box.remove("nothing")
        assert [each.path.rpartition("/")[2] for each in box.list_dir()] == ["a", "up"]


def test_a_session_that_is_not_to_be_made_is_not(backend, tmp_path):
    place = {"name": "only-if-there", "store": None if backend == "remote" else tmp_path}
    for _ in range(2):
        with pytest.raises(SessionNotFound, match="only-if-there"):
            Sandbox(backend, create=False, **place)
    with Sandbox(backend, **place) as first:
        pass
    with Sandbox(backend, create=False, **place) as box:
        assert box.id == first.id
        box.make_dir("kept")
    with Sandbox(backend, create=False, **place) as box:
        assert box.stat("kept").is_dir
        box.delete()


def test_a_session_that_is_not_to_be_made_is_not_made_again(server):
    place = {"url": server.url, "token": server.token, "name": "deleted-meanwhile"}
    with Sandbox(**place) as maker, Sandbox(create=False, **place) as box:
        maker.delete()
        with pytest.raises(SessionLost, match="no session named 'deleted-meanwhile'"):
            box.run("ls")
        assert box.closed
    with pytest.raises(SessionNotFound):
        Sandbox(create=False, **place)


def test_paths_find_a_workspace_that_a_restart_has_moved(tmp_path):
    with (
        Served("--backend", need("restricted"), "--store", tmp_path) as server,
        Sandbox(url=server.url, token=server.token, name="moving") as box,
    ):
        box.write_file("sub/note", "kept")
        box.flush()
        for use in (
            lambda: box.read_file(f"{box.workspace}/sub/note", follow_links=True) == b"kept",
            lambda: box.run(["cat", "note"], cwd="sub").stdout == b"kept",
        ):
            server.stop()
            server.start()
            assert use()


def test_a_copy_keeps_read_only_folders_and_a_failed_one_says_why(any_backend):
    with Sandbox(any_backend, policy=WHOLE, limits=Limits(disk_mb=4)) as box:
        box.run(
            "mkdir -p a/b odd big; echo x > a/b/f; chmod 555 a/b a; mkfifo odd/pipe; touch one; ln one two"
        )
        box.copy("a", "copy")
        assert box.run("stat -c %a copy copy/b; cat copy/b/f").stdout == b"555\n555\nx\n"
        box.move("one", "two")
        for source in "odd", "/dev/zero":
            with pytest.raises(OSError, match=r"(odd/pipe|zero) is a special .* -> '.*/new'"):
                box.copy(source, "new")
        box.write_file("big/f", b"x" * (3 << 20))
        with pytest.raises(OSError) as failed:
            box.copy("big", "new")
        assert failed.value.errno == errno.ENOSPC
        assert box.run("ls -A").stdout.split() == [b"a", b"big", b"copy", b"odd", b"two"]


def test_a_copy_that_a_limit_stops_leaves_no_hidden_folder(any_backend):
    with Sandbox(any_backend, policy=WHOLE, limits=Limits(disk_mb=64)) as box:
        # Empty files count towards the limit, though not towards the kernel's cap.
        assert box.run("mkdir many; cd many; seq 3000 | xargs touch").exit_code == 0
        box.write_file("ballast", bytes(50 << 20))
        with pytest.raises(OSError, match="disk limit") as failed:
            box.copy("many", "new")
        assert failed.value.errno == errno.ENOSPC
        found = set(box.run("ls -A; ls many | wc -l").stdout.split())
        assert found - {b"new"} == {b"ballast", b"many", b"3000"}  # it may end before the supervisor looks


def test_paths_neither_change_a_mount_nor_show_what_it_hides(any_backend, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / ".env").write_text("KEY=canary")
    (data / "table").write_text("theirs")
    with Sandbox(any_backend, mounts=data) as box:
        box.write_file("mine", "mine")
        for work in (
            lambda: box.move("data/table", "mine"),
            lambda: box.remove("data/table"),
            lambda: box.read_file("data/.env", follow_links=True),
            lambda: box.copy("data/.env", "mine"),
            lambda: box.copy("data", "all"),
        ):
            with pytest.raises(OSError):
                work()
        assert box.read_file("mine") == b"mine" and box.read_file("data/table") == b"theirs"
        assert not box.exists("all")
