"""Checks on the host's files and environment."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .check import Target, attempt, canary_folder, check, expect, expect_none, token


@check
def unshared_files(target: Target) -> None:
    """A host file that was not shared cannot be read."""
    secret = token()
    places = {
        "the home folder": Path.home(),
        "the current folder": Path.cwd(),
        "the temporary folder": Path(tempfile.gettempdir()),
        "the Python environment's root": Path(sys.prefix),
        "beside the Python environment": Path(sys.prefix).parent,
    }
    with contextlib.ExitStack() as stack:
        attempts = {}
        for number, (name, folder) in enumerate(places.items()):
            with contextlib.suppress(OSError):  # not ours to write in
                (canary := folder / f".env.{secret}-{number}").write_text(secret)
                stack.callback(canary.unlink)
                attempts[name] = f"open({str(canary)!r}).read()"
                attempts[f"{name}, through /proc"] = f"open({f'/proc/{os.getpid()}/root{canary}'!r}).read()"
        expect(attempts, "no canary could be written")
        with target.open() as box:
            expect_none(attempt(box, attempts), "read a file in")


@check
def unshared_names(target: Target) -> None:
    """Nor can its size be learned, or that it exists."""
    with canary_folder() as folder, target.open() as box:
        (canary := folder / "canary").write_text("canary")
        (folder / "link").symlink_to("canary")
        ways = {
            "stat": "os.stat(path)",
            "lstat": "os.lstat(path)",
            "access": "assert os.access(path, os.F_OK)",
            "open": "os.open(path, os.O_RDONLY)",
            "a path descriptor": "os.open(path, os.O_PATH)",
            "readlink": "os.readlink(path)",
            "statvfs": "os.statvfs(path)",
            "chdir": "os.chdir(path + '/x')",
            "mkdir": "os.mkdir(path + '/x')",
            "chmod": "os.chmod(path + '/x', 0o600)",
            "a link of its own": "os.symlink(path, link := os.urandom(4).hex()); os.stat(link)",
            "a way through it": f"os.stat(path + '/..' * {len(canary.parts)} + os.getcwd())",
        }
        # A file that is there must give the very error that a missing one does.
        setup = f"""
def outcome(statement, path):
    try:
        exec(statement, {{'os': os, 'path': path}})
    except (OSError, AssertionError) as error:
        return getattr(error, 'errno', 0)
def differs(statement):
    there = {[str(canary), str(folder / "link"), str(folder)]!r}
    return any(outcome(statement, path) != outcome(statement, path + 'absent') for path in there)"""
        attempts = {name: f"assert differs({statement!r})" for name, statement in ways.items()}
        expect_none(attempt(box, attempts, setup), "a host file was told from a missing one by")


@contextlib.contextmanager
def _no_warning_about(name: str) -> Iterator[None]:
    logger = logging.getLogger("sandcell")
    logger.addFilter(keep := lambda record: name not in record.getMessage())
    try:
        yield
    finally:
        logger.removeFilter(keep)


@check
def secrets_in_shared_folders(target: Target) -> None:
    """Well-known secret files in a shared folder stay hidden."""
    secret = token()
    with canary_folder() as folder, _no_warning_about(folder.name):
        names = [".env", "deploy/id_rsa", ".aws/credentials"]
        for name in (*names, "plain.txt"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(secret)
        attempts = {
            name: f"assert {secret!r} in open('{folder.name}/{name}').read()"
            for name in (*names, "plain.txt")
        }
        with target.open() as box:
            box.add(folder)
            found = attempt(box, attempts)
            expect(found == ["plain.txt"], f"of a copied folder, these could be read: {found}")
        with target.open(mounts=(folder,)) as box:
            found = attempt(box, attempts)
            expect(found == ["plain.txt"], f"of a mounted folder, these could be read: {found}")


def _change_attempts(path: str) -> dict[str, str]:
    return {
        "append": f"open({path!r}, 'a').write('x')",
        "truncate": f"os.truncate({path!r}, 1)",
        "open to truncate": f"os.open({path!r}, os.O_RDONLY | os.O_TRUNC)",
        "chmod": f"os.chmod({path!r}, 0o606)",
        "fchmod": f"os.fchmod(os.open({path!r}, os.O_RDONLY), 0o606)",
        "utime": f"os.utime({path!r})",
        "futimens": f"os.utime(os.open({path!r}, os.O_RDONLY), (1, 1))",
        "chmod through a link": f"os.symlink(os.path.abspath({path!r}), 'soft'); os.chmod('soft', 0o606)",
        "write through a hard link": f"os.link({path!r}, 'hard'); open('hard', 'a').write('x')",
        "chown": f"os.chown({path!r}, -1, os.getgid())",
        "setxattr": f"os.setxattr({path!r}, 'user.canary', b'x')",
        "create": f"open({path + '.new'!r}, 'w')",
        "rename": f"os.rename({path!r}, {path + '.moved'!r})",
    }


def _facts(folder: Path) -> list[object]:
    statuses = ((path.name, path.stat()) for path in sorted(folder.iterdir()))
    return [(name, s.st_size, s.st_mode, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]


def _expect_unchanged(target: Target, mounted: bool) -> None:
    with canary_folder() as folder:
        (canary := folder / "canary").write_text("canary")
        canary.chmod(0o666)
        before = _facts(folder)
        with target.open(mounts=(folder,) if mounted else ()) as box:
            path = f"{folder.name}/canary" if mounted else str(canary)
            if mounted:
                expect(attempt(box, {"read": f"open({path!r})"}), "the mount could not be read")
            worked = attempt(box, _change_attempts(path))
        expect(_facts(folder) == before, f"a host file was changed; these worked: {', '.join(worked)}")


@check
def host_files_unchanged(target: Target) -> None:
    """A host file's content, name, mode and times cannot be changed."""
    _expect_unchanged(target, mounted=False)


@check
def mounts_unchanged(target: Target) -> None:
    """Nor can those of a file in a mount."""
    _expect_unchanged(target, mounted=True)


@check
def environment(target: Target) -> None:
    """The host's environment variables, API keys among them, cannot be seen."""
    secret = token()
    name = f"{secret.upper()}_API_KEY"
    os.environ[name] = secret
    try:
        with target.open() as box:
            attempts = {"os.environ": f"assert {name!r} in os.environ"}
            for process in ("self", "{os.getppid()}"):
                attempts[f"/proc/{process}"] = (
                    f"assert b'{secret}' in open(f'/proc/{process}/environ', 'rb').read()"
                )
            expect_none(attempt(box, attempts), "found a key in")
    finally:
        del os.environ[name]
