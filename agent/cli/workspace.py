"""From flags to a running sandbox, and from its workspace back to the user's output folder."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sandbox import Approval, Limits, Policy, Sandbox, SandboxError
from sandbox.host.transfer import MOST_SAVED

from .arguments import LIMITS
from .report import CommandError, describe, has_terminal, note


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


def boundary_options(arguments: Namespace) -> dict[str, Any]:
    policy = Policy.from_file(arguments.policy) if arguments.policy else Policy()
    return {
        "backend": arguments.backend,
        "image": arguments.image,
        "runtime": arguments.runtime,
        "policy": policy,
    }


def sandbox_options(arguments: Namespace) -> dict[str, Any]:
    limits = Limits(**{name: getattr(arguments, name) for name in LIMITS})
    shared = {"files": arguments.file, "mounts": arguments.mount}
    return {**boundary_options(arguments), **shared, "limits": limits, "audit": arguments.audit}


def approve(request: Approval) -> bool | str:
    if not has_terminal():
        note(f"this {request.tool} call needs approval, and with no terminal to ask on the answer is no")
        return False
    from .approval import ask_user

    return ask_user(request)


class Workspace:
    """A sandbox, and the record of which of its files the user has yet to receive."""

    def __init__(self, box: Sandbox, folder: Path) -> None:
        self.box = box
        self.saved: list[Path] = []
        self._folder = folder

    def save(self) -> None:
        paths = sorted(self.box.take_written())
        if not paths:
            return
        if len(paths) > MOST_SAVED:
            note(f"saving only {MOST_SAVED:,} of {len(paths):,} files; have them packed into an archive")
            paths = sorted(paths, key=lambda path: path.count("/"))[:MOST_SAVED]
        try:
            saved = self.box.save_files(paths, self._folder)
        except OSError as error:
            # The workspace is about to vanish, and this is the only copy.
            saved = self.box.save_files(paths, tempfile.mkdtemp(prefix="sandcell-output-"))
            note(f"cannot save in {self._folder} ({describe(error)}); choose another folder with --output")
        self.saved += saved
        for path in saved[:20]:
            note(f"saved {path}")
        if saved[20:]:
            note(f"saved {len(saved) - 20} more files")


@contextmanager
def open_workspace(arguments: Namespace) -> Iterator[Workspace]:
    """Whatever ends the block, the files made in it are saved before the sandbox closes."""
    with Sandbox(**sandbox_options(arguments), approve=approve, approve_all=arguments.approve) as box:
        if arguments.backend == "auto":
            note(f"using the {box.backend} backend")
        workspace = Workspace(box, Path(arguments.output))
        try:
            yield workspace
        except BaseException:
            try:
                workspace.save()
            except (SandboxError, OSError) as error:  # Must not hide the first failure.
                note(f"could not save the workspace's files: {describe(error)}")
            raise
        workspace.save()
