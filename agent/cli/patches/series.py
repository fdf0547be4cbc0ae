"""Works out the steps from the files as they were shared, through each commit, to the workspace as it is.

Each step starts from what the one before left, and not from a commit's parent. So work that was uncommitted
when it was shared is never in a patch, though the sandbox may have committed it.
"""

import contextlib
import hashlib
import os
import shlex
import stat
from datetime import datetime
from pathlib import Path

from sandbox import Sandbox
from sandbox.backends.jail import GIT_EMAIL, GIT_NAME
from sandbox.descriptions import withheld
from sandbox.descriptions.names import listed
from sandbox.host.observation import is_plain_path

from ..changes import FileChange, share_of, write_new
from ..record import SharedPath
from ..report import CommandError, describe, note
from .mailbox import Mail, Version, blob_id, write_mail
from .repository import Commit, WorkspaceRepository, links_in, read_blob, read_repository

Files = dict[str, Version | None]  # by their paths in the workspace; None for one that is absent
_UNCOMMITTED = "Uncommitted changes from the sandbox"
_DELETED = "000000"
_SUBMODULE = "160000"


def export_patch(box: Sandbox, shares: list[SharedPath], changes: list[FileChange], path: Path) -> str:
    """Writes a new file, and returns how to apply it. Raises CommandError or OSError."""
    series = _Series(box, shares, changes)
    mails = series.mails()
    shared_links = {link for share in shares for link in share.links}
    if links := [link for link in links_in(box, shares) if link not in shared_links]:
        note(f"left out these new links: {listed(links)}")
    if series.ignored:
        note(f"left out these new files, which git ignores: {listed(series.ignored)}")
    if series.elsewhere:
        note(f"left out the work in {listed(series.elsewhere)}; merge or pop it in the sandbox first")
    if not mails:
        raise CommandError("nothing has changed in the files that were shared, so there is no patch")
    write_new(path, b"".join(write_mail(mail, series.algorithm) for mail in mails))
    count = "1 commit" if len(mails) == 1 else f"{len(mails):,} commits"
    command = "git am" if series.suits_am else "git apply"
    argument = shlex.quote(str(path.absolute()))
    advice = f"Wrote {path}, with {count}. In {series.root}, run: {command} {argument}"
    if series.suits_am and (left := _written_and_then_deleted(mails)):
        advice += f"\n`git apply` would leave behind {listed(left)}."
    return advice


class _Series:
    """The mails of one patch."""

    def __init__(self, box: Sandbox, shares: list[SharedPath], changes: list[FileChange]) -> None:
        self._box = box
        self._shares = shares
        self._room = box.limits.disk_mb << 20
        self._changes = {change.path: change for change in changes}
        self._in_the_workspace = box.list_files()
        self._repositories = self._read_repositories()
        self._commits = [commit for each in self._repositories.values() for commit in each.commits]
        self.algorithm = next((each.algorithm for each in self._repositories.values()), "sha1")
        committed = {file.path for commit in self._commits for file in commit.files}
        ignored = {path for each in self._repositories.values() for path in each.ignored} - committed
        self.elsewhere = [name for each in self._repositories.values() for name in each.elsewhere]
        self.ignored = {
            path for path in ignored if path in self._changes and self._changes[path].kind == "new"
        }
        self._places = {
            path: place
            for path in sorted({*self._changes, *committed} - self.ignored)
            if (place := self._place(path))
        }
        self.root = _root_of([place.share for place in self._places.values() if place.share])
        self._first = {path: self._as_shared(place) for path, place in self._places.items()}
        self._last = {path: self._as_it_is(path) for path in self._places}
        self.suits_am = False  # known once the mails are made

    def mails(self) -> list[Mail]:
        steps = [(commit, self._files_of(commit)) for commit in self._commits]
        steps.append((Commit(GIT_NAME, GIT_EMAIL, datetime.now().astimezone(), _UNCOMMITTED, []), self._last))
        mails = self._mails_of(steps)
        touched = {name for mail in mails for name in (*mail.before, *mail.after)}
        self.suits_am = all(self._was_committed(path) for path in self._places if self._name(path) in touched)
        if self.suits_am:
            return mails
        # `git apply` does all deletions first, so it must not be given a file that is deleted later.
        return self._mails_of(
            [(commit, {p: v for p, v in files.items() if self._last[p] or not v}) for commit, files in steps]
        )

    def _mails_of(self, steps: list[tuple[Commit, Files]]) -> list[Mail]:
        state = dict(self._first)
        mails = []
        for commit, files in steps:
            changed = [path for path, version in files.items() if version != state[path]]
            before = {self._name(path): old for path in changed if (old := state[path])}
            after = {self._name(path): new for path in changed if (new := files[path])}
            state |= files
            if changed:
                mails.append(Mail(commit.author, commit.email, commit.date, commit.message, before, after))
        return mails

    def _read_repositories(self) -> dict[str, WorkspaceRepository]:
        found = {}
        for name, share in {share.name: share for share in self._shares if share.is_folder}.items():
            was_shared = os.path.lexists(Path(share.source, ".git"))
            try:
                found[name] = read_repository(self._box, name, was_shared, list(self._changes))
            except (OSError, ValueError) as error:
                reason = describe(error)[:200]
                note(f"the commits in {share.source} cannot be read, so all its changes go as one: {reason}")
        return found

    def _place(self, path: str) -> FileChange | None:
        """Returns the file's place on the host, or None if the patch must leave it alone."""
        if not is_plain_path(path) or withheld.covers(self._box, path):
            return None
        place = self._changes.get(path) or FileChange(path, share_of(path, self._shares), b"")
        if reason := place.unfit():
            note(f"left out {path}: {reason}")
            return None
        if path in self._changes or place.kind != "new":
            return place
        # Only a commit names it. If the host has it, it was not shared; if the workspace has, it is a cache.
        return None if os.path.lexists(place.target) or path in self._in_the_workspace else place

    def _name(self, path: str) -> str:
        return self._places[path].target.relative_to(self.root).as_posix()

    def _folder_of(self, path: str) -> tuple[str, WorkspaceRepository]:
        share = self._places[path].share
        assert share
        return share.name, self._repositories.get(share.name) or WorkspaceRepository()

    def _as_shared(self, place: FileChange) -> Version | None:
        assert place.share
        if place.kind == "new":
            return None
        content = place.shared_content()
        if content is None and place.path not in self._changes:
            content = self._box.read_file(place.path)
        if content is None:
            content = self._from_history(place.path, place.share.digests[place.path])
        is_executable = bool(place.share.executable.get(place.path, 0) & stat.S_IXUSR)
        return Version(self._as_stored(place.path, content), is_executable)

    def _from_history(self, path: str, digest: str) -> bytes:
        """Returns a file as it was shared, when the host no longer has it so."""
        folder, repository = self._folder_of(path)
        if blob := repository.shared_blobs.get(path):
            with contextlib.suppress(OSError):
                stored = self._read_blob(folder, blob)
                for content in stored, stored.replace(b"\n", b"\r\n"):
                    if hashlib.sha256(content).hexdigest() == digest:
                        return content
        raise CommandError(
            f"{self._places[path].target} has changed on this machine since it was shared, and no commit has "
            "it as it was, so there is nothing to make a patch against; /apply writes the other files"
        )

    def _as_it_is(self, path: str) -> Version | None:
        first = self._first[path]
        if not (change := self._changes.get(path)):
            return first
        if change.content is None:
            return None
        is_executable = bool(first and first.is_executable)
        if change.executable is not None:
            is_executable = bool(change.executable & stat.S_IXUSR)
        return Version(self._as_stored(path, change.content), is_executable)

    def _as_stored(self, path: str, content: bytes) -> bytes:
        """Gives the content the line ends that git would store, as a patch is against those."""
        repository = self._folder_of(path)[1]
        rule = repository.line_ends.get(path)
        converted = content.replace(b"\r\n", b"\n")
        if not rule or converted == content:
            return content
        if rule == "auto":
            blob = repository.shared_blobs.get(path)
            is_stored_with_cr = blob and b"\r" in self._read_blob(self._folder_of(path)[0], blob)
            if b"\0" in content or b"\r" in converted or is_stored_with_cr:
                return content
        return converted

    def _files_of(self, commit: Commit) -> Files:
        files: Files = {}
        for file in (file for file in commit.files if file.path in self._places):
            if file.mode == _DELETED:
                files[file.path] = None
            elif file.mode in ("100644", "100755"):
                known = (each.content for each in (self._last[file.path], self._first[file.path]) if each)
                content = next((each for each in known if blob_id(each, self.algorithm) == file.blob), None)
                if content is None:
                    content = self._read_blob(self._folder_of(file.path)[0], file.blob)
                files[file.path] = Version(content, file.mode == "100755")
            elif file.mode == _SUBMODULE:
                note(f"left out the commit of the submodule {file.path}")
        return files

    def _read_blob(self, folder: str, blob: str) -> bytes:
        content = read_blob(self._box, folder, blob, self._room)
        self._room -= len(content)
        if self._room < 0:
            raise OSError("the committed files are larger than --disk-mb")
        return content

    def _was_committed(self, path: str) -> bool:
        """Whether the host's repository had the file as it was shared, without which `git am` refuses."""
        first = self._first[path]
        blob = blob_id(first.content, self.algorithm) if first else None
        share = self._places[path].share
        is_top = bool(share and Path(share.source) == self.root and os.path.lexists(self.root / ".git"))
        return is_top and self._folder_of(path)[1].shared_blobs.get(path) == blob


def _root_of(shares: list[SharedPath]) -> Path:
    """Returns the folder that the patch's paths start from.

    Within a repository that must be its top, or `git apply` would pass over them in silence.
    """
    folders = [share.source if share.is_folder else os.path.dirname(share.source) for share in shares]
    common = Path(os.path.commonpath(folders or [os.getcwd()]))
    return next((each for each in (common, *common.parents) if os.path.lexists(each / ".git")), common)


def _written_and_then_deleted(mails: list[Mail]) -> list[str]:
    written = set[str]()
    exists: dict[str, bool] = {}
    for mail in mails:
        written.update(mail.after)
        exists |= dict.fromkeys(mail.before, False) | dict.fromkeys(mail.after, True)
    return sorted(name for name in written if not exists[name])
