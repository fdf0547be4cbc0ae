"""`/diff` and `/apply`: the workspace, whose names and bytes are untrusted, against the shared files."""

import difflib
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandbox import Sandbox, SandboxError, atomic
from sandbox.descriptions import withheld
from sandbox.host import replacing, sharing
from sandbox.host.replacing import CACHES, EXECUTABLE, ExistingEntry, digest_of
from sandbox.wire.git_paths import is_in_git

from .record import SharedPath
from .renames import find_renames
from .report import note

_MAX_DIFF_BYTES = 1 << 20


def shares_of(
    paths: Iterable[str | Path], disk_mb: int, selection: sharing.Selection = sharing.EVERYTHING
) -> list[SharedPath]:
    """Records the digests of the files that are about to be shared.

    Call it before they are copied in: an edit in between then counts as the host's, and is safe.
    """
    shares = []
    for path in sharing.as_paths(paths):
        planned = sharing.plan_copy([path], disk_mb, selection=selection)
        items = [item for item in planned.items if not _is_ignored(item.name)]
        whole = Path(os.path.abspath(path))
        # A folder may be named through a link. A file that is a link stays one, so that nothing follows it.
        source = whole.resolve() if whole.is_dir() else whole.parent.resolve() / whole.name
        share = SharedPath(
            "" if selection.goes_to_the_top(path) else whole.name, str(source), whole.is_dir(), {}
        )
        for item in items:
            if stat.S_ISREG(item.status.st_mode):
                share.digests[item.name] = replacing.content_of(item)
                share.executable[item.name] = item.status.st_mode & EXECUTABLE
            elif stat.S_ISLNK(item.status.st_mode):
                share.links[item.name] = replacing.content_of(item)
        shares.append(share)
    return shares


def refuse_losses(box: Sandbox, paths: list[Path], new: list[SharedPath], earlier: list[SharedPath]) -> None:
    """Raises SandboxError if adding the paths, whose shares are `new`, would lose a file of the sandbox's.

    `Sandbox.add` knows only of the copies that this process made, and a chat outlasts that.
    """
    owners = _owners(earlier)
    new_owners = _owners(new)

    def is_refresh(item: sharing.Item, entry: ExistingEntry) -> bool:
        name = item.name
        if _is_ignored(name):  # caches and git's data have no digests, so only their folder can tell
            before = _folder_of(name, earlier)
            now = _folder_of(name, new)
        else:
            before = owners.get(name)
            now = new_owners.get(name)
        if not (before and now and _host_path(before, name) == _host_path(now, name)):
            return False
        return _is_ignored(name) or _is_untouched(before, name, entry)

    items = sharing.plan_copy(paths, box.limits.disk_mb, selection=box.core.files.selection).items
    remedy = "Rename yours, or have the sandbox's moved or deleted first."
    replacing.refuse_losses(items, partial(_look_up, box), is_refresh, remedy)


@dataclass
class FileChange:
    """A file that differs between the workspace and the host."""

    path: str  # in the workspace
    share: SharedPath | None  # None for a new file that lies in no shared folder
    content: bytes | None  # None if it was deleted
    executable: int | None = None  # the executable bits, if they are new or have changed

    @property
    def kind(self) -> str:
        return "deleted" if self.content is None else "changed" if self._before else "new"

    @property
    def target(self) -> Path:
        assert self.share
        return _host_path(self.share, self.path)

    def unfit(self) -> str | None:
        """Returns the reason why the file has no place on the host, or None."""
        if not self.share:
            return "it lies in no folder that was shared"
        if not self.path.isprintable() or "\\" in self.path or (os.name == "nt" and ":" in self.path):
            return "its name is not safe on this machine"
        return "it lies in .git" if is_in_git(self.target.as_posix()) else None

    def conflict(self) -> str | None:
        """Returns the reason why the file must not be written back, or None."""
        if reason := self.unfit():
            return reason
        if any(path.is_symlink() for path in (self.target, *self.target.parents)):
            return "a link is on its path"
        if os.path.lexists(self.target) if not self._before else not self._is_as_shared():
            return "it has changed on this machine since it was shared"
        if self._before and self.executable is not None:
            bits = self.target.stat().st_mode & EXECUTABLE
            # The umask may have narrowed the bits of a file that was applied, which matters not if all go.
            if self.executable and bits not in (self._executable_before, self.executable):
                return "its mode has changed on this machine since it was shared"
        return None

    def shared_content(self) -> bytes | None:
        """Returns the file as it was shared, if the host still has it so."""
        return self.target.read_bytes() if self._before and self._is_as_shared() else None

    def diff(self) -> Iterator[str]:
        if self.executable is not None:
            yield f"Mode: executable by {_who(self._executable_before or 0)} -> by {_who(self.executable)}"
        if self._keeps_content:
            return
        if self._before and not self._is_as_shared():
            yield "The file that was shared has changed since, so there is nothing to compare with."
            return
        if max(len(self.content or b""), self.target.stat().st_size if self._before else 0) > _MAX_DIFF_BYTES:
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
        """Writes the change to the host. Raises OSError."""
        assert self.share
        if conflict := self.conflict():  # again, as a person has taken time to answer
            raise OSError(conflict)
        if self.content is None:
            self.target.unlink()
            del self.share.digests[self.path]
            self.share.executable.pop(self.path, None)
            return
        if self._before:
            mode = stat.S_IMODE(self.target.stat().st_mode)
            if self.executable is not None:
                mode = mode & ~EXECUTABLE | self.executable
            if self._keeps_content:
                self.target.chmod(mode)
            else:  # like any write, this ends a file's right to run as its owner
                _replace(self.target, self.content, mode & ~(stat.S_ISUID | stat.S_ISGID))
        else:
            self.target.parent.mkdir(parents=True, exist_ok=True)
            write_new(self.target, self.content, 0o666 | (self.executable or 0))
            self.share.executable[self.path] = 0
        self.share.digests[self.path] = hashlib.sha256(self.content).hexdigest()
        if self.executable is not None:
            self.share.executable[self.path] = self.executable

    @property
    def _before(self) -> str | None:
        return self.share.digests.get(self.path) if self.share else None

    @property
    def _executable_before(self) -> int | None:
        return self.share.executable.get(self.path) if self.share else None

    @property
    def _keeps_content(self) -> bool:
        return self.content is not None and hashlib.sha256(self.content).hexdigest() == self._before

    def _is_as_shared(self) -> bool:
        return self.target.is_file() and digest_of(self.target) == self._before


def changes(box: Sandbox, shares: list[SharedPath], mounts: list[str]) -> list[FileChange]:
    """Lists the workspace's changes. Only a file that was copied in can count as deleted."""
    owners = _owners(shares)
    generated = box.core.project.generated if box.core.project else ()
    others = [
        path
        for path in box.list_files()
        if not (path in owners or path in generated or _is_ignored(path) or path.split("/")[0] in mounts)
        and not withheld.covers(box, path)
    ]
    entries = _look_up(box, paths := sorted([*owners, *others]))
    found = []
    room = box.limits.disk_mb << 20
    for path in paths:
        share = owners.get(path)
        entry = entries.get(path)
        if share and entry and _is_untouched(share, path, entry):
            continue
        if share and path in share.links:
            note(f"left out {path}, a link that was changed or deleted in the sandbox")
            continue
        if share and entry and stat.S_ISDIR(entry.mode):
            found.append(FileChange(path, share, None))
            continue
        try:
            content = box.read_file(path)
        except (FileNotFoundError, NotADirectoryError):
            found += [FileChange(path, share, None)] if share else []
            continue
        except (OSError, ValueError) as error:
            note(f"left out {path}, which is no plain file in the sandbox: {error}")
            continue
        if (room := room - len(content)) < 0:
            raise OSError("the changed files are larger than --disk-mb")
        change = FileChange(path, share or _folder_of(path, shares), content)
        if entry:
            bits = entry.mode & EXECUTABLE
            before = share.executable.get(path, bits) if share else 0
            change.executable = None if bits == before else bits
        found.append(change)
    return found


def with_renames(found: list[FileChange]) -> list[tuple[FileChange, str | None]]:
    """Gives each change, with the new path if it is a rename. A rename is one change to the old file."""
    new = {change.path: change for change in found if change.kind == "new"}
    gone = {change.path: change for change in found if change.kind == "deleted" and new}
    renames = find_renames(
        {path: change.shared_content() or b"" for path, change in gone.items()},
        {path: change.content or b"" for path, change in new.items()},
    )
    targets = {source: target for target, source in renames.items()}
    shown = []
    for change in (change for change in found if change.path not in renames):
        if target := targets.get(change.path):
            assert change.share
            bits = new[target].executable or 0
            changed_bits = None if bits == change.share.executable.get(change.path, bits) else bits
            change = FileChange(change.path, change.share, new[target].content, changed_bits)
        shown.append((change, target))
    return shown


def share_of(path: str, shares: list[SharedPath]) -> SharedPath | None:
    """Returns the shared path that a file came with, or else the shared folder that it lies in."""
    owner = next((share for share in reversed(shares) if path in share.digests), None)
    return owner or _folder_of(path, shares)


def changed_on_the_host(box: Sandbox, shares: list[SharedPath], output: Path) -> list[str]:
    """Gives the workspace's name of each shared file that the host has since changed, deleted or added.

    What lies in the `output` folder came from the sandbox, and is no news.
    """
    owners = _owners(shares)
    changed = set[str]()
    selection = box.core.files.selection
    for share in {(each.name, each.source): each for each in shares}.values():
        try:
            items = sharing.plan_copy([Path(share.source)], box.limits.disk_mb, selection=selection).items
        except SandboxError:  # it is gone, or has outgrown the workspace
            changed.add(share.name or ".")
            continue
        now = {}
        for item in items:
            inner = item.name if share.source == selection.project else item.name.partition("/")[2]
            path = "/".join(filter(None, [share.name, inner]))
            is_output = path not in owners and Path(item.source).is_relative_to(output)
            if not (stat.S_ISDIR(item.status.st_mode) or _is_ignored(path) or is_output):
                now[path] = replacing.content_of(item)
        then = {
            path: content for path, content in (share.digests | share.links).items() if owners[path] is share
        }
        changed.update(path for path, content in then.items() if now.get(path) != content)
        changed.update(now.keys() - owners.keys())
    return sorted(changed)


def forget_lost(box: Sandbox, shares: list[SharedPath], only_absent: bool = False) -> None:
    """Takes out of the shares each file that differs in the sandbox, when a loss and not a step may be why.

    `/apply` then neither deletes nor overwrites the host's file.
    """
    owners = _owners(shares)
    entries = _look_up(box, owners)
    for path, owner in owners.items():
        if path not in entries or not (only_absent or _is_untouched(owner, path, entries[path])):
            for share in shares:
                for known in share.digests, share.executable, share.links:
                    known.pop(path, None)


def write_new(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Makes a file, with that mode less the umask. Raises OSError if it exists, and leaves no half of one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise


def _look_up(box: Sandbox, paths: Iterable[str]) -> dict[str, ExistingEntry]:
    return replacing.look_up(box.call_isolated, box.limits.disk_mb, paths)


def _owners(shares: list[SharedPath]) -> dict[str, SharedPath]:
    """Maps each file and link to the shared path that it last came with."""
    return {path: share for share in shares for path in (*share.digests, *share.links)}


def _is_untouched(share: SharedPath, path: str, entry: ExistingEntry) -> bool:
    if stat.S_ISLNK(entry.mode):
        return share.links.get(path) == entry.content
    bits = entry.mode & EXECUTABLE
    return share.digests.get(path) == entry.content and share.executable.get(path, bits) == bits


def _host_path(share: SharedPath, path: str) -> Path:
    return Path(share.source, *path.split("/")[1 if share.name else 0 :])


def _who(executable: int) -> str:
    names = [
        name for name, bit in (("owner", 0o100), ("group", 0o010), ("others", 0o001)) if executable & bit
    ]
    return ", ".join(names) or "nobody"


def _folder_of(path: str, shares: list[SharedPath]) -> SharedPath | None:
    around = [s for s in reversed(shares) if s.is_folder and (not s.name or path.startswith(f"{s.name}/"))]
    return max(around, key=lambda share: len(share.name), default=None)


def _is_ignored(path: str) -> bool:
    return is_in_git(path) or not CACHES.isdisjoint(path.split("/"))


def _lines(data: bytes) -> list[str] | None:
    try:
        return None if b"\0" in data else re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None


def _replace(target: Path, content: bytes, mode: int) -> None:
    """Writes the file anew, with the same owner. A failure leaves the old one whole."""
    status = target.stat()
    if not os.access(target, os.W_OK):
        raise PermissionError("it is read-only")
    with atomic.replacing(target) as file:
        file.write(content)
        file.flush()  # now, as a write would clear a set-user-ID bit
        made = os.stat(file.name)
        if (made.st_uid, made.st_gid) != (status.st_uid, status.st_gid):
            shutil.chown(file.name, status.st_uid, status.st_gid)
        os.chmod(file.name, mode)
