"""What git needs, beside the files, to see a shared repository as the user's own git does.

The repository may be a stranger's. So its configuration is only listed, which runs nothing, and a path that
it names leads to nothing else of the user's.
"""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..policy import git_settings

_SECONDS = 2  # any file under `.git` may be a pipe
_LARGEST = 1 << 20
_USERS_SCOPES = ("system", "global", "command")
# git's setting, the name of its default file, and our key for the text.
PATTERN_FILES = [
    ("core.excludesfile", "ignore", git_settings.IGNORE),
    ("core.attributesfile", "attributes", git_settings.ATTRIBUTES),
]
_NAME_OF_A_PATTERN_FILE = re.compile("ignore|exclude|attributes", re.IGNORECASE)
# git's folder may hold anything beside these: hooks, notes, and in a bare repository other work trees.
_HISTORY = {"objects", "refs", "packed-refs", "reftable", "shallow", "info", "logs"}
_STATE_OF_A_WORK_TREE = re.compile(
    r"([A-Z_]+_)?HEAD|(MERGE|BISECT)_[A-Z_]+|index|sharedindex\.\w+|rebase-(merge|apply)|sequencer"
)
_DEFAULTS = {("core.filemode", "true"), ("core.repositoryformatversion", "0")}


@dataclass(frozen=True)
class Repository:
    """A work tree and git's folders for it, by their real paths."""

    top: str
    own: str  # holds HEAD and the index
    common: str  # holds the objects; another folder only for a linked work tree
    settings: Mapping[str, str]  # those that may be passed on
    is_acknowledged: bool  # whether git's folders name this work tree too, which a stranger cannot arrange


def is_history(name: str) -> bool:
    """Whether a name at the top of git's folder is one that all its work trees need."""
    return name in _HISTORY


def is_history_or_state(name: str) -> bool:
    """Whether a name at the top of git's folder is one that its own work tree needs."""
    return is_history(name) or bool(_STATE_OF_A_WORK_TREE.fullmatch(name))


def read_repository(top: str) -> Repository | None:
    """The repository of a real folder that holds a `.git`, or None if that leads to none."""
    own = os.path.join(top, ".git")
    if not os.path.isdir(own):
        own = _follow(top, read_small_file(own).removeprefix("gitdir: "))
    common = _follow(own, read_small_file(os.path.join(own, "commondir")))
    if not (os.path.isfile(os.path.join(own, "HEAD")) and os.path.isdir(os.path.join(common, "objects"))):
        return None
    listed = _list_configuration(own)
    if own == common:
        work_tree = listed.get("core.worktree")
        is_acknowledged = work_tree is not None and _follow(own, work_tree.value) == top
    else:
        is_registered = os.path.dirname(own) == os.path.join(common, "worktrees")
        pointer = _follow(own, read_small_file(os.path.join(own, "gitdir")))
        is_acknowledged = is_registered and pointer == os.path.join(top, ".git")
    return Repository(top, own, common, _passed(listed) | _patterns(listed, top), is_acknowledged)


def head_of(repository: Repository) -> str | None:
    """The id of the commit that is checked out, "none" before the first, or None if that cannot be told."""
    text = read_small_file(os.path.join(repository.own, "HEAD")).strip()
    if branch := re.fullmatch(r"ref: (refs/heads(/[^./\\\0][^/\\\0]*)+)", text):
        text = read_small_file(os.path.join(repository.common, branch[1])).strip()
        if not text and os.path.isfile(packed := os.path.join(repository.common, "packed-refs")):
            with contextlib.suppress(OSError), open(packed, encoding="utf-8", errors="replace") as lines:
                text = next((line.split()[0] for line in lines if line.endswith(f" {branch[1]}\n")), "")
        if not text:
            return "none"
    return text if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", text) else None


def configuration(repository: Repository, attribute_files: Iterable[str], passed_over: Iterable[str]) -> str:
    """The lines of a configuration for the sandbox. There are none where git's defaults are right.

    Args:
        attribute_files: the shared files that may name a filter.
        passed_over: paths in the work tree that the sandbox lacks, or has in another form.
    """
    settings = dict(repository.settings)
    attributes = "\n".join(
        [settings.get(git_settings.ATTRIBUTES, ""), *map(read_small_file, attribute_files)]
    )
    for name in re.findall(rf"\sfilter=({git_settings.FILTER_NAME})(?!\S)", attributes):
        settings[f"filter.{name}.clean"] = git_settings.STAND_IN_FILTER
        # Owners and inodes differ in a sandbox, so git would otherwise filter every large file each time.
        settings |= {"core.checkstat": "minimal", "core.trustctime": "false"}
    pairs = [*settings.items(), *((git_settings.PASSED_OVER, path) for path in passed_over)]
    return "".join(setting_lines(key, value) for key, value in pairs if (key, value) not in _DEFAULTS)


def setting_lines(key: str, value: str) -> str:
    section, *subsection, name = key.split(".")
    heading = " ".join([section, *map(git_settings.quoted, subsection)])
    return f"[{heading}]\n\t{name} = {git_settings.quoted(value)}\n"


@dataclass(frozen=True)
class _Setting:
    value: str
    is_users: bool  # and not the repository's


def _list_configuration(folder: str) -> dict[str, _Setting]:
    """All that holds for a repository, with the user's, the system's and what they include."""
    # Not from the current folder, where Windows would look first.
    places = (os.path.join(each, "git.exe" if os.name == "nt" else "git") for each in os.get_exec_path())
    if not (git := next((path for path in places if os.path.isabs(path) and shutil.which(path)), None)):
        return {}
    overriding = ("GIT_COMMON_DIR", "GIT_CONFIG", "GIT_WORK_TREE")
    try:
        printed = subprocess.run(
            [git, "--no-pager", f"--git-dir={folder}", "config", "--list", "--show-scope", "-z"],
            env={name: value for name, value in os.environ.items() if name not in overriding},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):  # then the user's git cannot read it either
        return {}
    words = os.fsdecode(printed).split("\0")
    listed = {}
    for scope, line in zip(words[::2], words[1::2], strict=False):
        key, has_value, value = line.partition("\n")
        listed[key] = _Setting(value if has_value else "true", scope in _USERS_SCOPES)
    return listed


def _passed(listed: Mapping[str, _Setting]) -> dict[str, str]:
    values = {key: listed[key].value.lower() or "false" for key in git_settings.PASSED if key in listed}
    return {key: value for key, value in values.items() if re.fullmatch(git_settings.PASSED[key], value)}


def _patterns(listed: Mapping[str, _Setting], top: str) -> dict[str, str]:
    """The text of the files that say what to ignore, and which attributes paths have, in every repository."""
    home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    texts = {}
    for key, default, our_key in PATTERN_FILES:
        setting = listed.get(key, _Setting(os.path.join(home, "git", default), is_users=True))
        named = os.path.expanduser(setting.value)
        path = _follow(top, named)
        # A repository could name any file of the user's, or hold a link to one under a relative name.
        is_users_choice = setting.is_users and os.path.isabs(named)
        if is_users_choice or _NAME_OF_A_PATTERN_FILE.search(os.path.basename(path)):
            texts[our_key] = read_small_file(path)
    return {key: text for key, text in texts.items() if text}


def _follow(folder: str, written: str) -> str:
    return os.path.realpath(os.path.join(folder, written.rstrip("\r\n").replace("\0", "")))


def read_small_file(path: str) -> str:
    """A small regular file's text, or nothing."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as file:
        return file.read(_LARGEST).decode(errors="surrogateescape")
