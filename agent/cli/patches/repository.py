"""Asks git, inside the sandbox, what has been committed there. The answers are only the sandbox's word."""

import base64
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import TypeAdapter

from sandbox import Sandbox
from sandbox.backends.jail import GIT_EMAIL
from sandbox.policy.git_settings import SHARED_COMMIT

from ..record import SharedPath

_PIECE = 8 << 20
_MAX_COMMITS = 500


@dataclass
class CommittedFile:
    path: str
    old_mode: str
    mode: str  # all zeros if it was deleted
    blob: str


@dataclass
class Commit:
    author: str
    email: str
    date: datetime
    message: str
    files: list[CommittedFile]


@dataclass
class WorkspaceRepository:
    """A repository in the workspace. Its paths are the workspace's, and only those that matter to a patch."""

    algorithm: Literal["sha1", "sha256"] = "sha1"
    commits: list[Commit] = field(default_factory=list)  # since it was shared, the oldest first
    shared_blobs: dict[str, str] = field(default_factory=dict)  # of the commit that it was shared at
    ignored: list[str] = field(default_factory=list)
    elsewhere: list[str] = field(default_factory=list)  # branches and stashes with work that HEAD lacks
    # Where git stores CRLF as LF: always, or if the file looks like text.
    line_ends: dict[str, Literal["always", "auto"]] = field(default_factory=dict)


def read_repository(box: Sandbox, folder: str, was_shared: bool, changed: list[str]) -> WorkspaceRepository:
    """Describes a folder's repository; `was_shared` if the host had it. Raises OSError or ValueError."""
    key = SHARED_COMMIT if was_shared else None
    found = box.call_isolated(_describe, folder, key, changed, _MAX_COMMITS, GIT_EMAIL)
    return TypeAdapter(WorkspaceRepository).validate_python(found)


def read_blob(box: Sandbox, folder: str, blob: str, max_bytes: int) -> bytes:
    """Returns a committed file's content. Raises OSError or ValueError."""
    content = bytearray()
    while len(content) <= max_bytes:
        piece = base64.b64decode(str(box.call_isolated(_read_blob, folder, blob, len(content), _PIECE)))
        content += piece
        if len(piece) < _PIECE:
            return bytes(content)
    raise OSError("the committed files are larger than --disk-mb")


def links_in(box: Sandbox, shares: list[SharedPath]) -> list[str]:
    """Lists the links in the shared folders, which `list_files` leaves out. Raises OSError or ValueError."""
    folders = sorted({share.name or "." for share in shares if share.is_folder})
    return TypeAdapter(list[str]).validate_python(box.call_isolated(_find_links, folders))


def _find_links(folders: list[str]) -> list[str]:
    """Runs in the sandbox. It stays out of mounts."""
    import os

    links = list[str]()
    device = os.stat(".").st_dev
    for top in folders:
        for folder, inner, files in os.walk(top):
            links += filter(os.path.islink, (os.path.normpath(f"{folder}/{name}") for name in inner + files))
            inner[:] = [name for name in inner if os.lstat(f"{folder}/{name}").st_dev == device]
    return links


def _describe(
    folder: str, key: str | None, changed: list[str], max_commits: int, email: str
) -> dict[str, Any]:
    """Runs in the sandbox."""
    import os
    import subprocess

    prefix = f"{folder}/" if folder else ""
    if not os.path.lexists(f"{prefix}.git"):
        return {}

    def git(*arguments: str, paths: Any = (), may_fail: bool = False) -> list[str]:
        given = b"".join(os.fsencode(path) + b"\0" for path in paths)
        ended = subprocess.run(["git", *arguments], cwd=folder or ".", input=given, capture_output=True)
        if ended.returncode and not may_fail:
            raise OSError(ended.stderr.decode(errors="replace").strip())
        return os.fsdecode(ended.stdout).split("\0")

    def words(*arguments: str) -> list[str]:
        return git(*arguments, may_fail=True)[0].split()

    shared = words("config", "--get", key) if key else ["none"]
    if not shared:
        raise OSError("the commit that it was shared at is not known")
    base = git("hash-object", "-t", "tree", "--stdin")[0].strip() if shared == ["none"] else shared[0]
    head = words("rev-parse", "--quiet", "--verify", "HEAD")
    ids = git("rev-list", "--first-parent", "--reverse", *head, f"^{base}")[0].split() if head else []
    if len(ids) > max_commits:
        raise OSError(f"there are more than {max_commits}")

    commits = []
    paths = {path.removeprefix(prefix) for path in changed if path.startswith(prefix)}
    for previous, commit in zip([base, *ids], ids, strict=False):
        facts = git("log", "-1", "--encoding=UTF-8", "--format=%an%x00%ae%x00%aI%x00%B", commit)
        facts = [os.fsencode(fact).decode(errors="replace") for fact in facts]
        listed = git("diff-tree", "-r", "-z", "--no-renames", previous, commit)
        files = []
        for line, path in zip(listed[::2], listed[1::2], strict=False):
            old_mode, mode, _, blob, _ = line.removeprefix(":").split()
            files.append({"path": prefix + path, "old_mode": old_mode, "mode": mode, "blob": blob})
            paths.add(path)
        commits.append(dict(zip(("author", "email", "date", "message"), facts, strict=False), files=files))

    entries = (line.partition("\t") for line in git("ls-tree", "-r", "-z", base)[:-1])
    autocrlf = words("config", "--get", "core.autocrlf")
    converts_all = bool(autocrlf) and autocrlf[0].lower() not in ("false", "no", "off", "0")
    attributes = git("check-attr", "-z", "--stdin", "text", "eol", paths=paths)
    line_ends = {}
    for path, text, eol in zip(attributes[::6], attributes[2::6], attributes[5::6], strict=False):
        if text == "set" or (text == "unspecified" and eol in ("lf", "crlf")):
            line_ends[prefix + path] = "always"
        elif text == "auto" or (text == "unspecified" and converts_all):
            line_ends[prefix + path] = "auto"
    ignored = git("check-ignore", "-z", "--stdin", paths=(f"./{path}" for path in paths), may_fail=True)
    unmerged = [f"--no-merged={commit}" for commit in head]
    line_format = "--format=%(committeremail)%(refname:short)"
    tips = words("for-each-ref", line_format, *unmerged, "refs/heads", "refs/stash")
    return {
        "elsewhere": [tip.partition(">")[2] for tip in tips if tip.startswith(f"<{email}>")],
        "algorithm": "sha1" if len(base) == 40 else "sha256",
        "commits": commits,
        "shared_blobs": {prefix + path: line.split()[2] for line, _, path in entries if path in paths},
        "ignored": [prefix + path.removeprefix("./") for path in ignored[:-1]],
        "line_ends": line_ends,
    }


def _read_blob(folder: str, blob: str, offset: int, size: int) -> str:
    """Runs in the sandbox."""
    import base64
    import subprocess

    command = ["git", "cat-file", "blob", blob]
    content = subprocess.run(command, cwd=folder or ".", capture_output=True, check=True).stdout
    return base64.b64encode(content[offset : offset + size]).decode()
