"""Chooses the files of a shared folder: `exclude=`, and for a project what git tracks or would track.

The repository may be a stranger's, and git would run programs that its configuration names. So git's lists
of patterns and its index are only parsed here.
"""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import BadShare
from ..policy import git_settings
from ..text import printable
from .folders import Skips
from .repositories import Repository, read_repository, read_small_file

# Not every project ignores these, and no test needs them.
_CLUTTER = {"__pycache__", "node_modules", "sandcell-output", "__pypackages__"}
_CLUTTER |= {".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_IN_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def skipping(source: str, exclude: Sequence[str], is_project: bool) -> Skips:
    """Tells what stays out of a folder, which is given by its real path. Raises SandboxError."""
    excluded = _Patterns(exclude, strict=True)
    ignored = _Ignored(source) if is_project else None

    def skips(name: str, entry: os.DirEntry[str]) -> str | None:
        if "/.git/" in f"/{name}":  # a part of a repository would be a damaged one
            return None
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_excluded := excluded.match(name, is_folder):
            return "excluded"
        if ignored and entry.name != ".git" and ignored.holds(name, is_folder, is_excluded is False):
            return "ignored"
        return None

    return skips


class _Patterns:
    """Lines as in a .gitignore."""

    def __init__(self, lines: Iterable[str], strict: bool = False) -> None:
        self._rules: list[tuple[re.Pattern[bytes], bool, bool]] = []
        for line in lines:
            from dulwich.ignore import translate  # slow to import, and a release has no list to read

            if strict:  # as a shell completes a path
                line = re.sub(r"^\./", "/", line)
            elif line.startswith("#"):
                continue
            pattern = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
            try:
                if pattern.rstrip("/"):
                    expression = re.compile(translate(os.fsencode(pattern.rstrip("/"))))
                    self._rules.append((expression, pattern.endswith("/"), not line.startswith("!")))
                elif strict:
                    raise ValueError("it is empty")
            except Exception as error:  # dulwich's releases raise different kinds
                if strict:
                    raise ValueError(f"exclude holds {line!r}, which is not a pattern: {error}") from None

    def match(self, name: str, is_folder: bool) -> bool | None:
        """Whether the last line that matches leaves the path out. None if none matches."""
        encoded = os.fsencode(name)
        for expression, only_folders, leaves_out in reversed(self._rules):
            if (is_folder or not only_folders) and expression.match(encoded):
                return leaves_out
        return None


class _WorkTree:
    """A repository, or a folder that could become one. Paths are relative to `top`."""

    def __init__(self, top: str, repository: Repository | None) -> None:
        self.top = top
        self._repository = repository
        self._lists: dict[str, _Patterns] = {}
        texts = []
        if repository:
            own = read_small_file(os.path.join(repository.common, "info", "exclude"))
            texts = [repository.settings.get(git_settings.IGNORE, ""), own]
        self._general = _Patterns("\n".join(texts).splitlines())

    @functools.cached_property
    def tracked(self) -> set[str]:
        """Each path in the index, and the folders that lead to it."""
        if not self._repository:
            return set()
        from dulwich.index import read_index
        from dulwich.object_format import get_object_format

        own = Path(self._repository.own)
        names: list[str] = []
        try:
            kind = get_object_format(self._repository.settings.get("extensions.objectformat"))
            for path in filter(Path.is_file, [own / "index", *own.glob("sharedindex.*")]):
                with path.open("rb") as file:
                    names += [os.fsdecode(entry.name) for entry in read_index(file, kind)]
        except Exception as error:  # a damaged index can raise anything
            raise BadShare(
                f"Cannot tell what git tracks in {printable(self.top)}, as its index cannot be read "
                f"({type(error).__name__}). Share it with files= (-f) and exclude= (--exclude)."
            ) from None
        found: set[str] = set()
        for name in names:
            while name and name not in found:
                found.add(name)
                name = posixpath.dirname(name)
        return found

    def ignores(self, name: str, is_folder: bool) -> bool:
        folder = name
        while folder:
            folder = posixpath.dirname(folder)
            if (
                verdict := self._list_in(folder).match(name[len(folder) :].lstrip("/"), is_folder)
            ) is not None:
                return verdict
        return bool(self._general.match(name, is_folder))

    def _list_in(self, folder: str) -> _Patterns:
        if folder not in self._lists:
            path = os.path.join(self.top, folder, ".gitignore")
            text = "" if os.path.islink(path) else read_small_file(path)
            self._lists[folder] = _Patterns(text.removeprefix("\ufeff").splitlines())
        return self._lists[folder]


class _Ignored:
    """What a project's copy leaves out. It is asked about each folder before what that holds."""

    def __init__(self, source: str) -> None:
        self._source = source
        tree, prefix = _work_tree_of(source)
        # A source release holds generated files that its .gitignore names.
        self._is_release = os.path.isfile(os.path.join(source, "PKG-INFO")) and not tree.tracked
        self._has_node_tests = has_node_tests(source)
        # For each folder: its work tree, its path in that, and whether only tracked files count there.
        self._folders = {"": (tree, prefix, False)}

    def holds(self, name: str, is_folder: bool, is_asked_for: bool) -> bool:
        """Says whether a path stays out. It `is_asked_for` if a `!` pattern of the user's brings it back."""
        if self._has_node_tests and "/node_modules/" in f"/{name}/":
            return name.endswith("node_modules/.cache")
        parent, own_name = posixpath.split(name)
        tree, prefix, is_ignored = self._folders[parent]
        inner = posixpath.join(prefix, own_name)
        path = os.path.join(self._source, name)
        is_ignored = is_ignored or (is_folder and _is_clutter(path))
        is_ignored = is_ignored or (not self._is_release and tree.ignores(inner, is_folder))
        is_ignored = is_ignored and not is_asked_for
        if is_ignored and inner not in tree.tracked:
            return True
        if is_folder and os.path.lexists(os.path.join(path, ".git")) and (within := read_repository(path)):
            self._folders[name] = _WorkTree(path, within), "", False
        elif is_folder:
            self._folders[name] = tree, inner, is_ignored
        return False


def has_node_tests(source: str) -> bool:
    """Whether a project's package.json has a test script."""
    import json

    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        text = read_small_file(os.path.join(source, "package.json")).removeprefix("\ufeff")
        return "no test specified" not in json.loads(text)["scripts"]["test"]
    return False


def _work_tree_of(source: str) -> tuple[_WorkTree, str]:
    """The repository that a folder is the top or a tracked part of, and its path in that."""
    top = next(
        (each for each in (Path(source), *Path(source).parents) if os.path.lexists(each / ".git")), None
    )
    if top and (repository := read_repository(str(top))):
        tree = _WorkTree(str(top), repository)
        prefix = Path(source).relative_to(top).as_posix()
        if prefix == ".":
            return tree, ""
        if prefix in tree.tracked:
            return tree, prefix
    return _WorkTree(source, None), ""


def _is_clutter(folder: str) -> bool:
    marks = (os.path.join(folder, name) for name in _IN_AN_ENVIRONMENT)
    return os.path.basename(folder) in _CLUTTER or any(map(os.path.exists, marks))
