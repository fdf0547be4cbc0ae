"""A hidden file in a mount stays hidden after the host has replaced it."""

import os
import subprocess

import pytest
from support import need

from sandbox import BadShare, CannotStart, CheckpointFailed, Policy, Sandbox, backends
from sandbox.host.covers import Covers
from sandbox.wire.messages import Mount

CANARY = "canary-7f3a"
READ = "print(open('app/.env').read())"


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


def save_as_an_editor(path):
    new = path.with_name("new")
    new.write_text(f"KEY={CANARY}\n")
    new.replace(path)


@pytest.fixture
def app(tmp_path):
    folder = tmp_path / "app"
    folder.mkdir()
    (folder / ".env").write_text("KEY=old\n")
    git(folder, "init")
    return folder


def read_secrets(box):
    code = (
        "for name in '.env', '.git/config':\n try: print(open('app/' + name).read())\n except OSError: pass"
    )
    return box.python(code).observation


@pytest.mark.parametrize("name", backends.NAMES)
def test_the_session_moves_under_new_covers_and_says_what_ended(name, app):
    with Sandbox(need(name), mounts=app, policy=Policy(allow=["sleep"])) as box:
        box.python("import threading\nx = 41\nthread = threading.Timer(60, int)\nthread.start()")
        box.write_file("mine.txt", "kept")
        mark = box.checkpoint()
        job = box.start("sleep 60")
        save_as_an_editor(app / ".env")
        git(app, "remote", "add", "origin", f"https://me:{CANARY}@example.invalid/app")

        told = read_secrets(box)
        assert CANARY not in told
        for part in ("app/.env", "app/.git/config", "new sandbox", "marks", "sleep 60", "variables: thread"):
            assert part in told
        assert job.poll() is not None
        assert box.python("print(x + 1, open('mine.txt').read())").observation.strip() == "42 kept"
        with pytest.raises(CheckpointFailed):
            box.rewind(mark)


def test_a_replacement_at_a_bad_moment_shows_nothing(any_backend, app):
    can_start = True

    def launcher(name, spec):
        if not can_start:
            raise CannotStart("no room")
        return backends.launch(name, spec)

    def edit():
        """Replaces the secret, and tries to read it."""
        save_as_an_editor(app / ".env")
        with pytest.raises(BadShare):
            box.read_file("app/.env")

    def approve(request):
        save_as_an_editor(app / ".env")
        return True

    with Sandbox(any_backend, mounts=app, functions=[edit], launcher=launcher) as box:
        shown = []
        result = box.python(f"x = 1\nedit()\n{READ}\nx = 2", on_output=shown.append)
        assert not result.ok and "withheld" in result.observation
        assert CANARY not in f"{result!r} {result.observation} {shown}"

        can_start = False
        for use in (lambda: box.python(READ), lambda: box.read_file("app/.env"), box.variables, box.fork):
            with pytest.raises(BadShare, match="no room"):
                use()
        can_start = True
        assert box.python("x").value == "2"

        can_start = False
        save_as_an_editor(app / ".env")
        box.reset()
        with pytest.raises(BadShare, match="no room"):
            box.python(READ)

    with Sandbox(any_backend, mounts=app, approve=approve, approve_all=True) as box:
        told = read_secrets(box)
        assert CANARY not in told and "new sandbox" in told and "withheld" not in told


def test_what_counts_as_a_lost_cover(app):
    secret = app / ".env"
    mounts = [Mount(name="app", source=str(app), hidden=[".env"])]
    covers = Covers(mounts)
    secret.write_text("written in place")
    assert not covers.lost()

    os.link(secret, app / "other")
    secret.unlink()
    assert not covers.lost()
    later = Covers()
    later.inherit(covers)
    (app / "other").rename(secret)  # the same inode
    assert covers.lost() == later.lost() == "app/.env"

    covers = Covers(mounts)
    secret.unlink()
    secret.touch()  # which would get the inode's number again
    assert covers.lost() == "app/.env"

    substituted = Covers(
        [Mount(name="app", source=str(app), hidden=[]), Mount(name="app/.env", source=os.devnull, hidden=[])]
    )
    save_as_an_editor(secret)
    assert substituted.lost() == "app/.env"
