"""Starts a sandbox from the flags, and saves its new files in the user's output folder."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandbox import Approval, LimitExceeded, Limits, Policy, Sandbox, SandboxError, SandboxOptions
from sandbox.host import job_commands
from sandbox.policy.testing import allowing_tests

from ..sessions.lease import Lease
from . import functions
from .arguments import LIMITS
from .report import CommandError, describe, has_terminal, note
from .secrets import secrets_from

_SAVED_AT_ONCE = 1000


def read_input(arguments: Namespace) -> str:
    text: str | None = arguments.input
    if text == "-" or (text is None and not sys.stdin.isatty()):
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CommandError(
                f"standard input is not UTF-8 (byte {error.start}); save it as UTF-8"
            ) from None
    if not text or text.isspace():
        raise CommandError(f"`sandcell {arguments.command}` needs an input, in quotes or on standard input")
    return text


def boundary_options(arguments: Namespace) -> SandboxOptions:
    policy = Policy.from_file(arguments.policy) if arguments.policy else Policy()
    if arguments.shell == "all":
        policy = Policy(["*"], ask=policy.ask)
    elif arguments.allow_tests:
        policy = allowing_tests(policy)
    return {
        "backend": arguments.backend,
        "image": arguments.image,
        "runtime": arguments.runtime,
        "policy": policy,
        "packages": arguments.packages,
        "network": arguments.net,
        "secrets": secrets_from(arguments.secret),
        "url": getattr(arguments, "url", None),  # `serve` has no such flag
    }


def sandbox_options(arguments: Namespace) -> SandboxOptions:
    limits = Limits(**{name: getattr(arguments, name) for name in LIMITS})
    return {
        **boundary_options(arguments),
        "files": arguments.file,
        "project": arguments.project,
        "exclude": arguments.exclude,
        "mounts": arguments.mount,
        "limits": limits,
        "audit": arguments.audit,
        "functions": functions.from_files(arguments.functions),
    }


def approve(request: Approval) -> bool | str:
    if not has_terminal():
        note(f"this {request.tool} call needs approval, and with no terminal to ask on the answer is no")
        return False
    from .approval import ask_user

    return ask_user(request)


class Workspace:
    """A sandbox, and the record of which of its files the user has yet to receive."""

    def __init__(self, lease: Lease, folder: Path) -> None:
        self.lease = lease
        self.saved: list[Path] = []
        self.folder = folder
        self._unsaved: list[str] = []  # Outlasts a save that fails or is interrupted.

    @property
    def box(self) -> Sandbox:
        return self.lease.open()

    def save(self) -> None:
        self._unsaved = sorted({*self._unsaved, *self.box.take_written()})
        before = len(self.saved)
        room = self.box.limits.disk_mb << 20
        try:
            while batch := self._unsaved[:_SAVED_AT_ONCE]:
                if room < 0:  # Sparse files and links can claim far more than the workspace holds.
                    raise LimitExceeded(
                        f"The files to save are larger than --disk-mb; {len(self._unsaved):,} are left."
                    )
                saved = self._save(batch)
                self.saved += saved
                del self._unsaved[: len(batch)]
                room -= sum(path.stat().st_size for path in saved)
        except SandboxError:
            self._unsaved = []  # Trying again would only copy the same files once more.
            raise
        finally:
            for path in self.saved[before : before + 20]:
                note(f"saved {path}")
            if more := len(self.saved[before + 20 :]):
                note(f"saved {more:,} more files")

    def _save(self, paths: list[str]) -> list[Path]:
        try:
            return self.box.save_files(paths, self.folder)
        except OSError as error:
            # The workspace is about to vanish, and this is the only copy.
            note(f"cannot save in {self.folder} ({describe(error)}); choose another folder with --output")
            self.folder = Path(tempfile.mkdtemp(prefix="sandcell-output-"))
            return self.box.save_files(paths, self.folder)


@contextmanager
def open_workspace(arguments: Namespace) -> Iterator[Workspace]:
    """Starts a sandbox. However the block ends, its new files are saved before it closes."""
    options = sandbox_options(arguments) | {"approve": approve, "approve_all": arguments.approve}
    with (lease := Lease(**options)) as box:
        if arguments.backend == "auto":
            note(f"using the {box.backend} backend")
        workspace = Workspace(lease, Path(arguments.output))
        try:
            yield workspace
        except BaseException:
            try:
                workspace.save()
            except (SandboxError, OSError) as error:  # Must not hide the first failure.
                note(f"could not save the workspace's files: {describe(error)}")
            raise
        if running := workspace.box.core.connection.jobs.commands_running():
            note(f"unfinished jobs end with the sandbox: {', '.join(map(job_commands.short, running))}")
        workspace.save()
