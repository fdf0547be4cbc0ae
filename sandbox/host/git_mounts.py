"""Completes the repositories in mounts, by further mounts: of git's folder, and of files of our making."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path

from .. import atomic
from ..errors import BadShare
from ..packages.cache import cache_folder
from ..wire.messages import Mount
from .folders import Found, is_secret, walk
from .items import way
from .repositories import configuration, is_history_or_state, read_repository


def further_mounts(
    mounts: list[Mount], noted: list[str], plan: Callable[[str, str, Iterable[Found]], Mount]
) -> list[Mount]:
    """What these mounts need beside them and on top of them, in that order.

    Args:
        noted: each `.git` and each file of attributes in them, links aside.
        plan: makes the mount of a folder, given its path, a name and what it holds.
    """
    folders = list(mounts)
    configurations = dict[str, str]()
    pointers = dict[str, str]()
    for marker in sorted((path for path in noted if os.path.basename(path) == ".git"), key=len):
        top = os.path.dirname(marker)
        if not (name := _name_of(marker, mounts)) or not (repository := read_repository(top)):
            continue
        here = posixpath.dirname(name)
        if not _name_of(repository.common, folders) and repository.is_acknowledged:
            found = walk(repository.common, lambda name: name == "worktrees" or is_history_or_state(name))
            folders.append(plan(repository.common, _free_name(posixpath.basename(here), folders), found))
        own = _name_of(repository.own, folders)
        common = _name_of(repository.common, folders)
        if not own or not common:
            continue
        if own != name and _pointed_to(marker) != way(own, here):
            pointers[name] = f"gitdir: {way(own, here)}\n"
        within = [path for path in noted if path.startswith((top + os.sep, repository.common + os.sep))]
        attribute_files = [p for p in within if p.endswith("attributes") and _name_of(p, folders)]
        text = configuration(repository, attribute_files, _covered(here, mounts))
        original = os.path.join(repository.common, "config")
        if text and os.path.isfile(original) and not os.path.islink(original):
            # Linked work trees have one configuration among them, in which the last word is the main one's.
            others = configurations.get(path := f"{common}/config", "")
            configurations[path] = others + text if own == common else text + others
    made = [
        Mount(name=name, source=_kept(text), hidden=[]) for name, text in (configurations | pointers).items()
    ]
    return [*folders[len(mounts) :], *made]


def _name_of(path: str, mounts: list[Mount]) -> str | None:
    """Where a real path shows in the workspace, if it does."""
    for mount in mounts:
        if Path(path).is_relative_to(mount.source):
            inner = Path(path).relative_to(mount.source).as_posix()
            if not any(f"{inner}/".startswith(f"{hidden}/") for hidden in mount.hidden):
                return posixpath.normpath(f"{mount.name}/{inner}")
    return None


def _free_name(work_tree: str, mounts: list[Mount]) -> str:
    """A name for git's folder, in a spelling that counts as `.git` where a chat looks for changes."""
    name = f".git:{work_tree}"
    while any(mount.name == name for mount in mounts):
        name += "+"
    return name


def _pointed_to(marker: str) -> str:
    return os.fsdecode(Path(marker).read_bytes()).removeprefix("gitdir: ").rstrip("\r\n")


def _covered(work_tree: str, mounts: list[Mount]) -> list[str]:
    """What is hidden in it under another name than a secret's. The script that starts git knows those."""
    return [
        name.removeprefix(f"{work_tree}/")
        for mount in mounts
        for hidden in mount.hidden
        if (name := f"{mount.name}/{hidden}").startswith(f"{work_tree}/")
        and not is_secret(os.path.join(mount.source, hidden))
    ]


def _kept(text: str) -> str:
    """The path of a file with this text. It is named after its content, so it never changes under a mount."""
    content = text.encode(errors="surrogateescape")
    folder = cache_folder("git")
    path = folder / hashlib.sha256(content).hexdigest()[:24]
    try:
        if not (path.is_file() and path.read_bytes() == content):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with atomic.replacing(path) as file:
                file.write(content)
                os.chmod(file.name, 0o644)  # a container reads it as another user
    except OSError as error:
        raise BadShare(
            f"Cannot keep git's settings in {folder}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from None
    return str(path)
