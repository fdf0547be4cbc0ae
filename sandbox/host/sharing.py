"""Decides what of the host's folders a sandbox gets to see."""

import os
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BadShare
from ..lists import as_list
from ..wire.messages import Mount
from .folders import Found, Skips, closed_paths, walk
from .items import MAX_FILES, Tree, list_tree, settle_links, too_many
from .items import Item as Item

HostPath = str | os.PathLike[str]
_MAX_HIDDEN = 500
_TELL_OF_A_REPOSITORY = (".git", ".gitattributes", "attributes")


@dataclass(frozen=True)
class Selection:
    """What stays out of the folders that a sandbox gets, beside secrets."""

    exclude: Sequence[str] = ()  # patterns, as in a .gitignore at the top of each folder
    project: str | None = None  # the real path of the folder of which only git's choice is copied

    def goes_to_the_top(self, path: Path) -> bool:
        """Whether what the folder holds is copied to the top of the workspace, and not under its name."""
        return path == Path() or os.path.realpath(path) == self.project

    def skips_in(self, source: str) -> Skips | None:
        if not self.exclude and source != self.project:
            return None
        from .ignoring import skipping

        return skipping(source, self.exclude, is_project=source == self.project)


EVERYTHING = Selection()


@dataclass
class Share:
    names: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)


class _Room:
    """What is left of the workspace's space, and of the number of entries that a copy may have."""

    def __init__(self, disk_mb: int) -> None:
        self.size = disk_mb << 20
        self.entries = MAX_FILES

    def take(self, items: list[Item]) -> bool:
        """Counts the items, if they fit."""
        size = sum(disk_cost(item.size) for item in items)
        if fits := size <= self.size and len(items) <= self.entries:
            self.size -= size
            self.entries -= len(items)
        return fits


def as_paths(paths: HostPath | Iterable[HostPath], option: str = "files") -> list[Path]:
    listed = as_list(option, paths, str, os.PathLike)
    if "" in listed:  # Path reads it as ".", so a variable that is not set would share the whole folder
        raise BadShare('Cannot share an empty path. For the current folder, write ".".')
    return [Path(path).expanduser() for path in listed]


def plan_copy(
    paths: Iterable[Path], disk_mb: int, taken: Iterable[str] = (), selection: Selection = EVERYTHING
) -> Share:
    """Lists what to copy. It reads only git's own small files, so a refusal is quick. Raises SandboxError."""
    trees = []
    room = _Room(disk_mb)
    for path in paths:
        source = _resolve(path)
        if not (name := "." if selection.goes_to_the_top(path) else os.path.basename(os.path.abspath(path))):
            raise BadShare(f"Cannot share {path}: name a folder below it.")
        trees.append(tree := list_tree(source, name, skips=selection.skips_in(source)))
        if len(tree.items) > room.entries:
            raise too_many(path)
        if not room.take(tree.items):
            raise BadShare(
                f"{path} does not fit in the workspace's {disk_mb} MB. "
                "Raise disk_mb (--disk-mb), or share it with mounts= (--mount). "
                "To leave a part out, use exclude= (--exclude)."
            )
    _connect(trees, room)
    share = Share(items=[item for tree in trees for item in tree.items])
    names = set(taken)
    for item in share.items:
        if "/" not in item.name:
            _claim(item.name, names)
            share.names.append(item.name)
    shared = {item.name for item in share.items}  # a secret may have been named beside its folder
    share.withheld = [name for tree in trees for name in tree.withheld if name not in shared]
    return share


def plan_mounts(paths: Iterable[Path], exclude: Sequence[str] = ()) -> list[Mount]:
    """The mounts of these paths, and then those that their repositories need. Raises SandboxError."""
    mounts = []
    names = set[str]()
    noted = list[str]()
    for path in paths:
        source = _resolve(path)
        name = os.path.basename(os.path.abspath(path))
        if not name:
            raise BadShare(f"Cannot mount {path}: name a folder below it.")
        _claim(name, names)
        walked = walk(source, skips=Selection(exclude).skips_in(source))
        found = [each for each in walked if each.unfit or each.entry.name in _TELL_OF_A_REPOSITORY]
        mounts.append(_mount(source, name, found))
        noted += [each.entry.path for each in found if not each.unfit and not each.entry.is_symlink()]
    if not noted:
        return mounts
    from .git_mounts import further_mounts

    return mounts + further_mounts(mounts, noted, _mount)


def disk_cost(size: int) -> int:
    return max(4096, size + -size % 4096)


def project_folder(path: HostPath) -> str:
    """The real path of what `project=` names. Raises SandboxError or TypeError."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"project takes the path of one folder, not {type(path).__name__}.")
    if not os.path.isdir(source := _resolve(*as_paths(path, "project"))):
        raise BadShare(f"A project is a folder, and {os.fspath(path)} is a file.")
    return source


def _claim(name: str, names: set[str]) -> None:
    if name in names:
        raise BadShare(f"Two shared paths are both named {name}. Rename one, or share their parent folder.")
    names.add(name)


def _resolve(path: Path) -> str:
    if not path.exists():
        raise BadShare(f"Cannot share {path}: there is no such file or folder.")
    if not (path.is_file() or path.is_dir()):
        raise BadShare(f"Cannot share {path}: it is not a regular file or a folder.")
    if not os.access(path, os.R_OK):
        raise BadShare(f"Cannot share {path}: permission denied.")
    return os.path.realpath(path)


def _connect(trees: list[Tree], room: _Room) -> None:
    """Settles what leads from one shared path to another: links, and repositories' pointers."""
    places = [tree.places() for tree in trees]
    everywhere = {source: name for each in places for source, name in each.items()}
    # What is shared twice counts first where it lies in the same tree.
    views = [(tree, ChainMap(own, everywhere)) for tree, own in zip(trees, places, strict=True)]
    for tree, view in views:
        settle_links(tree, view)
    if any(source.endswith(f"{os.sep}.git") for source in everywhere):
        from .git_copies import complete_repositories

        complete_repositories(views, room.take)


def _mount(source: str, name: str, walked: Iterable[Found]) -> Mount:
    found = list(walked)
    # A link needs no cover: it leads nowhere outside, and what it leads to inside has its own.
    closed = closed_paths(source, [each.entry for each in found if each.unfit])
    closed |= {each.entry.path for each in found if each.skipped}
    hidden = [Path(each).relative_to(source).as_posix() for each in closed if not os.path.islink(each)]
    if len(hidden) > _MAX_HIDDEN:
        raise BadShare(
            f"{source} holds over {_MAX_HIDDEN} secret files, or excluded ones. Mount a folder below it."
        )
    return Mount(name=name, source=source, hidden=sorted(hidden))
