"""Completes the repositories in a copy: their settings, and git's folder where that lies elsewhere."""

import dataclasses
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..errors import SandboxError
from ..policy.git_settings import SHARED_COMMIT
from .items import Item, Places, Tree, list_tree, settle_links, way
from .repositories import (
    PATTERN_FILES,
    Repository,
    configuration,
    head_of,
    is_history,
    is_history_or_state,
    read_repository,
    setting_lines,
)


def complete_repositories(views: Sequence[tuple[Tree, Places]], fits: Callable[[list[Item]], bool]) -> None:
    """Changes the trees' items.

    Args:
        views: each tree, with the places of all that is shared.
        fits: says whether there is room for more items, and then counts them.
    """
    made: dict[str, dict[str, bytes]] = defaultdict(dict)  # by the name of the item that brings them
    for tree, places in views:
        for marker in [item for item in tree.items if posixpath.basename(item.name) == ".git"]:
            top = os.path.dirname(marker.source)
            here = posixpath.dirname(marker.name)
            if marker.target or top not in places or not (repository := read_repository(top)):
                continue
            common = None
            if repository.own in places and repository.common in places:
                common = places[repository.common]
                if not marker.is_folder:
                    made[marker.name][marker.name] = _encoded(
                        f"gitdir: {way(places[repository.own], here)}\n"
                    )
            elif repository.is_acknowledged and not marker.is_folder:
                common = _bring_history(tree, marker, repository, fits)
                if common and common != marker.name:
                    made[marker.name][f"{marker.name}/commondir"] = _encoded(f"{way(common, marker.name)}\n")
            if common:
                _add_settings(made[common], tree, repository, here, common)
    for tree, _ in views:
        tree.items = [dataclasses.replace(i, made=made[i.name]) if i.name in made else i for i in tree.items]


def _bring_history(
    tree: Tree, marker: Item, repository: Repository, fits: Callable[[list[Item]], bool]
) -> str | None:
    """Puts git's folder in the place of the file that points to it, and returns its common folder's name.

    A history that is too large stays out, and there is then none.
    """
    tree.items.remove(marker)
    common = marker.name if repository.own == repository.common else f"{marker.name}/common"
    try:
        brought = _part(repository.own, marker.name, is_history_or_state)
        if common != marker.name:
            brought += _part(repository.common, common, is_history)
    except (SandboxError, PermissionError):  # too many files, or none that may be read
        brought = []
    if not brought or not fits(brought):
        tree.withheld.append(marker.name)
        return None
    tree.items += brought
    return common


def _part(folder: str, name: str, is_wanted: Callable[[str], bool]) -> list[Item]:
    tree = list_tree(folder, name, is_wanted)
    settle_links(tree, tree.places())
    return tree.items


def _add_settings(made: dict[str, bytes], tree: Tree, repository: Repository, here: str, common: str) -> None:
    prefix = f"{here}/" if here else ""
    attribute_files = [
        item.source
        for item in tree.items
        if item.name.endswith((".gitattributes", "/info/attributes"))
        and item.name.startswith((prefix, common))
        and stat.S_ISREG(item.status.st_mode)
    ]
    altered = (name for name in (*tree.withheld, *tree.excluded, *tree.redirected) if name.startswith(prefix))
    text = configuration(repository, attribute_files, (name.removeprefix(prefix) for name in altered))
    # These are for a git that no rule binds, which reads the configuration as it is.
    text += setting_lines("core.quotepath", "false")
    text += setting_lines("core.hookspath", "/dev/null")  # the user's hooks need the user's machine
    if head := head_of(repository):
        text += setting_lines(SHARED_COMMIT, head)
    for key, name, our_key in PATTERN_FILES:
        if patterns := repository.settings.get(our_key):
            made[path := f"{common}/sandcell-{name}"] = _encoded(patterns)
            text += setting_lines(key, way(path, here))
    # Linked work trees have one configuration among them, in which the last word is the main one's.
    ours = _encoded(text)
    others = made.get(path := f"{common}/config", b"")
    made[path] = others + ours if repository.own == repository.common else ours + others


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
