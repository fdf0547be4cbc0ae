"""`/diff` and `/apply`: the workspace, whose names and bytes are untrusted, against the shared files."""

import contextlib
import difflib
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sandbox import Sandbox
from sandbox.host import sharing

from ..prompting import withheld
from .record import Share
from .report import note

_MOST_DIFF_BYTES = 1 << 20
_ASKED_AT_ONCE = 2000
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
# With the other spellings that Windows takes for it.
_GIT = re.compile(r"(\.git|git~\d)[. ]*(:.*)?", re.IGNORECASE)


def shares_of(paths: Iterable[str | Path], disk_mb: int) -> list[Share]:
    """Call it before the files are copied in: an edit in between then counts as the host's, and is safe."""
    shares = []
    for path in sharing.as_paths(paths):
        items = sharing.plan_copy([path], disk_mb).items
        files = [item for item in items if stat.S_ISREG(item.status.st_mode) and not _is_ignored(item.name)]
        whole = Path(os.path.abspath(path))
        # A folder may be named through a link. A file that is a link stays one, so that nothing follows it.
        source = whole.resolve() if whole.is_dir() else whole.parent.resolve() / whole.name
        digests = {item.name: _digest_of(Path(item.source)) for item in files}
        shares.append(Share("" if path == Path() else whole.name, str(source), whole.is_dir(), digests))
    return shares


@dataclass
class Change:
    path: str  # in the workspace
    share: Share | None  # None for a new file that lies in no shared folder
    content: bytes | None  # None if it was deleted

    @property
    def kind(self) -> str:
        return "deleted" if self.content is None else "changed" if self._before else "new"

    @property
    def target(self) -> Path:
        assert self.share
        return Path(self.share.source, *self._steps)

    def obstacle(self) -> str | None:
        """Why it must not be written back, if it must not."""
        if not self.share:
            return "it lies in no folder that was shared"
        if not self.path.isprintable() or "\\" in self.path or (os.name == "nt" and ":" in self.path):
            return "its name is not safe on this machine"
        if any(map(_GIT.fullmatch, self.target.parts)):
            return "it lies in .git"
        if any(path.is_symlink() for path in (self.target, *self.target.parents)):
            return "a link is on its path"
        if os.path.lexists(self.target) if not self._before else not self._is_as_shared():
            return "it has changed on this machine since it was shared"
        return None

    def diff(self) -> Iterator[str]:
        if self._before and not self._is_as_shared():
            yield "The file that was shared has changed since, so there is nothing to compare with."
            return
        if (
            max(len(self.content or b""), self.target.stat().st_size if self._before else 0)
            > _MOST_DIFF_BYTES
        ):
            yield f"Too large to show; it now has {len(self.content or b''):,} bytes."
            return
        old, new = (
            _lines(data) for data in (self.target.read_bytes() if self._before else b"", self.content or b"")
        )
        if old is None or new is None:
            yield f"Not UTF-8 text; it now has {len(self.content or b''):,} bytes."
            return
        for line in list(difflib.unified_diff(old, new))[2:]:
            yield line.removesuffix("\n")
            if not line.endswith("\n"):
                yield "\\ No newline at end of file"

    def apply(self) -> None:
        """Raises OSError."""
        assert self.share
        if obstacle := self.obstacle():  # again, as a person has taken time to answer
            raise OSError(obstacle)
        if self.content is None:
            self.target.unlink()
            del self.share.digests[self.path]
            return
        if self._before:
            _replace(self.target, self.content)
        else:
            self.target.parent.mkdir(parents=True, exist_ok=True)
            with open(self.target, "xb") as file:
                file.write(self.content)
        self.share.digests[self.path] = hashlib.sha256(self.content).hexdigest()

    @property
    def _before(self) -> str | None:
        return self.share.digests.get(self.path) if self.share else None

    @property
    def _steps(self) -> list[str]:
        return self.path.split("/")[1 if self.share and self.share.name else 0 :]

    def _is_as_shared(self) -> bool:
        return self.target.is_file() and _digest_of(self.target) == self._before


def changes(box: Sandbox, shares: list[Share], mounts: list[str]) -> list[Change]:
    """Only what was copied in can count as deleted, so a withheld file never does."""
    owners = {path: share for share in shares for path in share.digests}  # a later share wins
    found, room = [], box.limits.disk_mb << 20
    unchanged = _unchanged(box, {path: share.digests[path] for path, share in owners.items()})
    for path in sorted({*owners, *box.list_files()} - unchanged):
        share = owners.get(path)
        if not share and (_is_ignored(path) or path.split("/")[0] in mounts or withheld.covers(box, path)):
            continue
        try:
            content = box.read_file(path)
        except FileNotFoundError:
            found += [Change(path, share, None)] if share else []
            continue
        except (OSError, ValueError) as error:
            note(f"left out {path}, which is no plain file in the sandbox: {error}")
            continue
        if share and hashlib.sha256(content).hexdigest() == share.digests[path]:
            continue
        if (room := room - len(content)) < 0:
            raise OSError("the changed files are larger than --disk-mb")
        found.append(Change(path, share or _folder_of(path, shares), content))
    return found


def _unchanged(box: Sandbox, digests: dict[str, str]) -> set[str]:
    """Spares reading each file out. A sandbox that lies here only keeps its own changes from the user."""
    unchanged, pairs = set[str](), list(digests.items())
    for start in range(0, len(pairs), _ASKED_AT_ONCE):
        batch = pairs[start : start + _ASKED_AT_ONCE]
        with contextlib.suppress(OSError, TypeError):  # then they are read
            answers = box.call_isolated(_are_as_shared, batch)
            unchanged.update(
                path for (path, _), is_same in zip(batch, answers, strict=False) if is_same is True
            )
    return unchanged


def _are_as_shared(digests: list[tuple[str, str]]) -> list[bool]:
    """Runs in the sandbox."""
    import functools
    import hashlib
    import os
    import stat

    @functools.cache
    def has_no_link(folder: str) -> bool:
        return not folder or (not os.path.islink(folder) and has_no_link(os.path.dirname(folder)))

    def is_same(path: str, digest: str) -> bool:
        try:
            if not (has_no_link(os.path.dirname(path)) and stat.S_ISREG(os.lstat(path).st_mode)):
                return False
            with open(path, "rb", buffering=0) as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == digest
        except OSError:
            return False

    return [is_same(path, digest) for path, digest in digests]


def _folder_of(path: str, shares: list[Share]) -> Share | None:
    around = [s for s in reversed(shares) if s.is_folder and (not s.name or path.startswith(f"{s.name}/"))]
    return max(around, key=lambda share: len(share.name), default=None)


def _is_ignored(path: str) -> bool:
    return any(step in _CACHES or _GIT.fullmatch(step) for step in path.split("/"))


def _digest_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _lines(data: bytes) -> list[str] | None:
    try:
        return None if b"\0" in data else re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None


def _replace(target: Path, content: bytes) -> None:
    """A failure leaves the old file whole. The mode and the owner are the host's, never the sandbox's."""
    status = target.stat()
    if not os.access(target, os.W_OK):
        raise PermissionError("it is read-only")
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".sandcell-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        if (os.stat(temporary).st_uid, os.stat(temporary).st_gid) != (status.st_uid, status.st_gid):
            shutil.chown(temporary, status.st_uid, status.st_gid)
        os.chmod(temporary, stat.S_IMODE(status.st_mode))
        os.replace(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)
