"""Decides what of the host's folders a sandbox gets to see."""

import fnmatch
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import SandboxError
from ..secret_names import SECRET_NAMES, TEMPLATE_NAMES
from ..wire.messages import Mount

HostPath = str | os.PathLike[str]
MOST_FILES = 100_000
_MOST_HIDDEN = 500
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, SECRET_NAMES)), re.IGNORECASE)
# A remote's address in .git/config often holds a token.
_SECRET_PLACES = re.compile(
    r"/(\.git/((modules|worktrees)/.+/)?config(\.worktree)?|gh/hosts\.yml|huggingface/(stored_)?tokens?)$"
)
_TEMPLATE_NAME = re.compile("|".join(map(fnmatch.translate, TEMPLATE_NAMES)), re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    name: str  # relative to the workspace
    source: str
    status: os.stat_result


@dataclass
class Share:
    names: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)


class _Found(NamedTuple):
    entry: os.DirEntry[str]
    name: str  # relative to the shared folder
    unfit: bool  # a secret, a special file or a closed folder


def as_paths(paths: HostPath | Iterable[HostPath]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if "" in listed:  # Path reads it as ".", so a variable that is not set would share the whole folder
        raise SandboxError('Cannot share an empty path. For the current folder, write ".".')
    return [Path(path).expanduser() for path in listed]


def plan_copy(paths: Iterable[Path], disk_mb: int, taken: Iterable[str] = ()) -> Share:
    """Reads no content, so that a refusal is quick. Raises SandboxError."""
    share, names, size = Share(), set(taken), 0
    for path in paths:
        for item in _items(path, share.withheld):
            if "/" not in item.name:
                _claim(item.name, names)
                share.names.append(item.name)
            share.items.append(item)
            size += disk_cost(item.status.st_size if stat.S_ISREG(item.status.st_mode) else 0)
            if size > disk_mb << 20:
                raise SandboxError(
                    f"{path} does not fit in the workspace's {disk_mb} MB. "
                    "Raise disk_mb (--disk-mb), or share it with mounts= (--mount)."
                )
            if len(share.items) > MOST_FILES:
                raise _too_many(path)
    shared = {item.name for item in share.items}  # a secret may have been named beside its folder
    share.withheld = [name for name in share.withheld if name not in shared]
    return share


def plan_mounts(paths: Iterable[Path]) -> list[Mount]:
    mounts, names = [], set[str]()
    for path in paths:
        source = _resolve(path)
        name = os.path.basename(os.path.abspath(path))
        if not name:
            raise SandboxError(f"Cannot mount {path}: name a folder below it.")
        _claim(name, names)
        # A link needs no cover: it leads nowhere outside, and what it leads to inside has its own.
        closed = _closed(source, [each.entry for each in _walk(source) if each.unfit])
        hidden = [Path(each).relative_to(source).as_posix() for each in closed if not os.path.islink(each)]
        if len(hidden) > _MOST_HIDDEN:
            raise SandboxError(f"{path} holds over {_MOST_HIDDEN} secret files. Mount a folder below it.")
        mounts.append(Mount(name=name, source=source, hidden=sorted(hidden)))
    return mounts


def disk_cost(size: int) -> int:
    return max(4096, size + -size % 4096)


def _claim(name: str, names: set[str]) -> None:
    if name in names:
        raise SandboxError(
            f"Two shared paths are both named {name}. Rename one, or share their parent folder."
        )
    names.add(name)


def _resolve(path: Path) -> str:
    if not path.exists():
        raise SandboxError(f"Cannot share {path}: there is no such file or folder.")
    if not (path.is_file() or path.is_dir()):
        raise SandboxError(f"Cannot share {path}: it is not a regular file or a folder.")
    if not os.access(path, os.R_OK):
        raise SandboxError(f"Cannot share {path}: permission denied.")
    return os.path.realpath(path)


def _is_secret(path: str) -> bool:
    return bool(
        _SECRET_NAME.match(os.path.basename(path)) or _SECRET_PLACES.search(path.replace(os.sep, "/"))
    )


def _items(path: Path, withheld: list[str]) -> Iterator[Item]:
    source = _resolve(path)
    prefix = "" if path == Path() else f"{os.path.basename(os.path.abspath(path))}/"
    if prefix == "/":
        raise SandboxError(f"Cannot share {path}: name a folder below it.")
    if prefix:
        yield Item(prefix[:-1], source, os.stat(source))
    found = list(itertools.islice(_walk(source), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise _too_many(path)
    closed = _closed(source, [each.entry for each in found if each.unfit])
    for entry, name, _ in found:
        if _lies_in(entry.path, closed):
            continue
        real = _real(entry)
        # A link is copied as a file, if it leads to one that is shared anyway.
        leads_astray = entry.is_symlink() and not (
            _lies_in(real, {source})
            and os.path.isfile(real)
            and real not in closed
            and not _lies_in(real, closed)
        )
        if entry.path in closed or leads_astray:
            withheld.append(prefix + name)
        else:
            yield Item(prefix + name, real, entry.stat())


def _too_many(path: Path) -> SandboxError:
    return SandboxError(f"{path} holds over {MOST_FILES:,} files. Share it with mounts= (--mount).")


def _real(entry: os.DirEntry[str]) -> str:
    return os.path.realpath(entry) if entry.is_symlink() else entry.path


def _lies_in(path: str, folders: set[str]) -> bool:
    while folders and path != (path := os.path.dirname(path)):
        if path in folders:
            return True
    return False


def _closed(source: str, unfit: list[os.DirEntry[str]]) -> set[str]:
    """The outermost paths in `source` that must stay out."""
    secrets = [entry for entry in unfit if _is_secret(entry.path)]
    templates = _safe_templates(secrets)
    paths = {entry.path for entry in unfit if entry.path not in templates}
    # A link may be a secret's name for a plain file or folder.
    targets = {_real(entry) for entry in secrets if entry.is_symlink()} - set(templates.values())
    paths |= {target for target in targets if _lies_in(target, {source}) and os.path.exists(target)}
    return {path for path in paths if not _lies_in(path, paths)}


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


def _walk(source: str) -> Iterator[_Found]:
    pending = [(source, "")] if os.path.isdir(source) else []
    while pending:
        folder, prefix = pending.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                plain = (
                    os.access(entry, os.R_OK | os.X_OK)
                    if is_folder
                    else entry.is_symlink() or entry.is_file()
                )
                unfit = not plain or _is_secret(entry.path)
                yield _Found(entry, prefix + entry.name, unfit)
                if is_folder and not unfit:
                    pending.append((entry.path, f"{prefix}{entry.name}/"))
