"""What a copy is made of, and where its links lead."""

import dataclasses
import itertools
import os
import posixpath
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..errors import BadShare, SandboxError
from .folders import Skips, closed_paths, is_secret, lies_in, walk

MAX_FILES = 100_000
Places = Mapping[str, str]  # for each path of the host's that is shared, its name in the workspace


@dataclass(frozen=True)
class Item:
    name: str  # relative to the workspace
    source: str
    status: os.stat_result
    target: str | None = None  # of a link
    made: Mapping[str, bytes] = field(default_factory=dict)  # our own files, in it or in its place, by name

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def size(self) -> int:
        return self.status.st_size if stat.S_ISREG(self.status.st_mode) else 0

    def is_in_place(self) -> bool:
        """Whether the host still has it. A new link in its place, or in its folder's, may lead anywhere."""
        try:
            mode = os.lstat(self.source).st_mode
        except OSError:
            return False
        folder = os.path.dirname(self.source)
        return stat.S_IFMT(mode) == stat.S_IFMT(self.status.st_mode) and os.path.realpath(folder) == folder


@dataclass
class Tree:
    """One path that is copied."""

    source: str  # a real path
    name: str  # "." for the workspace itself
    items: list[Item] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    redirected: list[str] = field(default_factory=list)  # links that reach their goal by another way

    def places(self) -> dict[str, str]:
        return {self.source: self.name} | {item.source: item.name for item in self.items}


def list_tree(
    source: str, name: str, is_wanted: Callable[[str], bool] | None = None, skips: Skips | None = None
) -> Tree:
    """Lists all but secrets and special files. Links get their targets from `settle_links`."""
    tree = Tree(source, name)
    prefix = "" if name == "." else f"{name}/"
    if prefix:
        tree.items.append(Item(name, source, os.stat(source)))
    found = list(itertools.islice(walk(source, is_wanted, skips), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise too_many(source)
    closed = closed_paths(source, [each.entry for each in found if each.unfit])
    for entry, inner, _, skipped in found:
        if skipped == "excluded":
            tree.excluded.append(prefix + inner)
        elif skipped and not is_secret(entry.path):
            continue
        elif skipped or entry.path in closed:
            tree.withheld.append(prefix + inner)
        elif not lies_in(entry.path, closed):
            tree.items.append(Item(prefix + inner, entry.path, entry.stat(follow_symlinks=False)))
    return tree


def too_many(path: object) -> SandboxError:
    return BadShare(f"{path} holds over {MAX_FILES:,} files. Share it with mounts= (--mount).")


def settle_links(tree: Tree, places: Places) -> None:
    """Keeps the links that lead to something shared, or to nothing in a shared folder. The rest stay out."""
    items = []
    for item in tree.items:
        if not stat.S_ISLNK(item.status.st_mode):
            items.append(item)
        elif (goal := _place_of(os.path.realpath(item.source), places)) is None:
            tree.withheld.append(item.name)
        else:
            written = target = os.readlink(item.source)
            if not _works_as_written(item.source, written, places):
                target = way(goal, start=posixpath.dirname(item.name))
            if target != written:
                tree.redirected.append(item.name)
            items.append(dataclasses.replace(item, target=target))
    tree.items = items


def way(name: str, start: str) -> str:
    """The relative path to a name in the workspace, from a folder there."""
    return posixpath.relpath(f"/{name}", f"/{start}")


def _place_of(path: str, places: Places) -> str | None:
    """A path's name in the workspace. One that does not exist has one too, if its folder is shared."""
    absent: list[str] = []
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path, step = os.path.split(path)
        absent.insert(0, step)
    return posixpath.normpath(posixpath.join(places[path], *absent)) if path in places else None


def _works_as_written(link: str, target: str, places: Places) -> bool:
    """Whether each step of a link's target leads in the workspace where it does on the host."""
    if os.path.isabs(target):
        return False
    folder = os.path.dirname(link)
    for step in target.split("/"):
        start = _place_of(folder, places)
        path = os.path.normpath(os.path.join(folder, step))
        if start is None or _place_of(path, places) != posixpath.normpath(f"{start}/{step}"):
            return False
        folder = os.path.realpath(path)
    return True
