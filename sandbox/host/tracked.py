"""Which files are just as their git repository has them.

The repository may be a stranger's. git would run programs that its configuration names (a file monitor,
filters, a fetch of a missing object), so dulwich reads it, which for this runs none. It does so in a process
of its own, with a deadline, since any file under `.git` may be a pipe or unpack without end.
"""

import contextlib
import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_SECONDS = 10
_MEMORY = 2 << 30
_LARGEST = 1 << 20


def unchanged(paths: Iterable[str]) -> set[str]:
    """Those of these real paths that hold what was last committed, or for a new file, what was added.

    A file of which that cannot be told is not among them.
    """
    roots = {path: root for path in paths if (root := _root(path))}
    if not roots:
        return set()
    try:
        answer = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps(roots).encode(),
            capture_output=True,
            cwd=os.path.dirname(sys.executable),  # a relative PYTHONPATH must not find the stranger's code
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return set()
    return set(json.loads(answer.stdout))


def _root(path: str) -> str | None:
    return next((str(folder) for folder in Path(path).parents if os.path.lexists(folder / ".git")), None)


def _is_unchanged(path: str, root: str) -> bool:
    from dulwich.index import Index, IndexEntry
    from dulwich.object_store import tree_lookup_path
    from dulwich.objects import Blob, Commit
    from dulwich.repo import Repo

    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST:
        return False
    name = os.fsencode(Path(path).relative_to(root).as_posix())
    with Repo(root) as repository:
        try:
            head = repository[repository.head()]
            assert isinstance(head, Commit)
            mode, known = tree_lookup_path(repository.__getitem__, head.tree, name)
        except KeyError:  # no commit holds it yet
            entry = Index(repository.index_path(), object_format=repository.object_format)[name]
            assert isinstance(entry, IndexEntry)
            mode = entry.mode
            known = entry.sha
        content = Path(path).read_bytes()
        forms = content, content.replace(b"\r\n", b"\n")  # a checkout may have changed the line ends
        ids = [Blob.from_string(form).get_id(repository.object_format) for form in forms]
    return stat.S_ISREG(mode) and known in ids


def _main() -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    found = []
    for path, root in json.load(sys.stdin).items():
        with contextlib.suppress(Exception):  # a damaged repository can raise anything
            found += [path] if _is_unchanged(path, root) else []
    print(json.dumps(found))


if __name__ == "__main__":
    _main()
