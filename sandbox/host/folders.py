"""Walks a folder that is to be shared, and finds what in it must stay out."""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import BadShare
from ..secret_names import SECRET_NAMES, TEMPLATE_NAMES
from ..text import printable

_LONGEST_PATH = 3900  # Linux takes 4,095 bytes, and a sandbox puts folders of its own in front
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, SECRET_NAMES)), re.IGNORECASE)
# A remote's address in .git/config often holds a token.
_SECRET_PLACES = re.compile(
    r"/(\.git/((modules|worktrees)/.+/)?config(\.worktree)?|gh/hosts\.yml|huggingface/(stored_)?tokens?)$"
)
_IN_GITS_FOLDER = ("HEAD", "objects", "refs")
_TEMPLATE_NAME = re.compile("|".join(map(fnmatch.translate, TEMPLATE_NAMES)), re.IGNORECASE)


# Given a path in a shared folder, says "excluded" or "ignored" if it is to stay out.
Skips = Callable[[str, os.DirEntry[str]], str | None]


class Found(NamedTuple):
    entry: os.DirEntry[str]
    name: str  # relative to the shared folder
    unfit: bool  # a secret, a special file, a closed folder or something unwanted
    skipped: str | None = None  # why the user does not want it, which also makes it unfit


def is_secret(path: str) -> bool:
    folder, name = os.path.split(path)
    if _SECRET_NAME.match(name) or _SECRET_PLACES.search(path.replace(os.sep, "/")):
        return True
    # git's folder may have any name, and the configuration a backup beside it.
    return name.startswith("config") and all(os.path.exists(os.path.join(folder, n)) for n in _IN_GITS_FOLDER)


def _real(entry: os.DirEntry[str]) -> str:
    return os.path.realpath(entry) if entry.is_symlink() else entry.path


def lies_in(path: str, folders: Collection[str]) -> bool:
    while folders and path != (path := os.path.dirname(path)):
        if path in folders:
            return True
    return False


def closed_paths(source: str, unfit: list[os.DirEntry[str]]) -> set[str]:
    """The outermost paths in `source` that must stay out."""
    secrets = [entry for entry in unfit if is_secret(entry.path)]
    templates = _safe_templates(secrets)
    paths = {entry.path for entry in unfit if entry.path not in templates}
    # A link may be a secret's name for a plain file or folder.
    targets = {_real(entry) for entry in secrets if entry.is_symlink()} - set(templates.values())
    paths |= {target for target in targets if lies_in(target, {source}) and os.path.exists(target)}
    return {path for path in paths if not lies_in(path, paths)}


def _safe_templates(secrets: list[os.DirEntry[str]]) -> dict[str, str]:
    """The templates that nobody has filled in, as their repository shows, each with its real path."""
    named = {entry.path: _real(entry) for entry in secrets if _TEMPLATE_NAME.fullmatch(entry.name)}
    # What a link leads to may go by a real secret's name, and then that name counts.
    real = {_real(entry) for entry in secrets if entry.path not in named}
    candidates = {
        target
        for target in named.values()
        if target not in real or _TEMPLATE_NAME.fullmatch(Path(target).name)
    }
    if not candidates:
        return {}
    from .tracked import unchanged

    safe = unchanged(candidates)
    return {path: target for path, target in named.items() if target in safe}


def walk(
    source: str, is_wanted: Callable[[str], bool] | None = None, skips: Skips | None = None
) -> Iterator[Found]:
    """Gives all below a folder, but enters nothing unfit. `is_wanted` chooses among the names at its top.

    Raises:
        SandboxError: a path is so long that it could be neither searched for secrets nor hidden.
    """
    pending = [(source, "")] if os.path.isdir(source) else []
    while pending:
        folder, prefix = pending.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                if len(os.fsencode(entry.path)) > _LONGEST_PATH:
                    raise BadShare(
                        f"Cannot share {printable(source)}: a path in it is too long, over {_LONGEST_PATH:,} "
                        f"bytes. Shorten it, or share another folder. It starts {printable(prefix[:100])}"
                    )
                is_folder = entry.is_dir(follow_symlinks=False)
                plain = (
                    os.access(entry, os.R_OK | os.X_OK)
                    if is_folder
                    else entry.is_symlink() or entry.is_file()
                )
                is_unwanted = is_wanted is not None and not prefix and not is_wanted(entry.name)
                skipped = skips(prefix + entry.name, entry) if skips else None
                unfit = is_unwanted or not plain or is_secret(entry.path) or bool(skipped)
                yield Found(entry, prefix + entry.name, unfit, skipped)
                if is_folder and not unfit:
                    pending.append((entry.path, f"{prefix}{entry.name}/"))
