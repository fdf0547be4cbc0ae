"""A workspace for pydantic-ai. Each is a stored session, which its reference names."""

# ruff: noqa: E402
import contextlib
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from sandbox import (
    FileStat,
    Sandbox,
    SandboxBusy,
    SandboxClosed,
    SandboxOptions,
    SessionLost,
    SessionNotFound,
    Status,
    Store,
)
from sandbox.backends import remote
from sandbox.extras import require
from sandbox.host.sharing import HostPath

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from ..folders import state_folder
from ..sessions.lease import Lease
from .commands import SETTING, in_thread, outcome, run_command, timeout_message
from .open_sessions import OpenSessions

PROVIDER = "sandcell"
Value = TypeVar("Value")
# A reference may come from a history that a user sent, and must not open a session that something else made.
_NAME = re.compile("workspace-[0-9a-f]{32}")
_REFUSED = 126
_sessions = OpenSessions()


class SandcellWorkspace(AbstractCapability[Any]):
    """Gives each of an agent's conversations a sandbox. It takes `Sandbox`'s options, but for `name`."""

    def __init__(self, *, store: Store | HostPath | None = None, **options: Unpack[SandboxOptions]) -> None:
        self._store = store
        self._options = Lease(**options).options

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> "SandcellWorkspaceBackend | None":
        return self.backend(ref) if ref is None or ref.provider == PROVIDER else None

    def backend(self, ref: WorkspaceRef | None = None) -> "SandcellWorkspaceBackend":
        """Returns a backend for that workspace, or for a new one."""
        return SandcellWorkspaceBackend(ref, store=self._store, **self._options)

    async def destroy(self, ref: WorkspaceRef) -> None:
        """Deletes a workspace, unless it is gone already."""
        await self.backend(ref).destroy()


class SandcellWorkspaceBackend:
    """One workspace. Its first use makes a new sandbox, or opens the one that `ref` names.

    Args:
        store: the folder that keeps it. With none, a server does, or else Sandcell's own folder.
        options: those of `Sandbox`. A reference holds none of them, so give them each time.
    """

    def __init__(
        self,
        ref: WorkspaceRef | None = None,
        *,
        store: Store | HostPath | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        if ref and not (ref.provider == PROVIDER and _NAME.fullmatch(ref.id)):
            raise ValueError(f"{ref!r} is not a reference to a Sandcell workspace.")
        self._ref = ref
        self._options = Lease(**options).options
        if store is None and not remote.is_wanted(self._options):
            store = state_folder() / "workspaces"
        self._store = store
        self._box: Sandbox | None = None
        self._opening = threading.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> Sandbox:
        """Returns the workspace's `Sandbox`, which stays open for as long as you keep this backend."""
        with _gone_as_unavailable():
            return self._box or await in_thread(self._open, outlasts_cancel=False)

    async def close(self) -> None:
        """Saves the workspace and ends its sandbox, for all its backends. The reference can open it again."""
        if self._box:
            await in_thread(self._box.close)

    async def destroy(self) -> None:
        """Stops any command, and deletes the workspace."""
        if not (ref := self._ref):
            return
        if self._box and self._box.closed:
            self._box = None
        if store := self._store:  # with no sandbox, as a damaged workspace cannot be opened
            with contextlib.suppress(SandboxBusy):  # it is open, perhaps in this process
                return await in_thread(lambda: _as_store(store).delete(ref.id))
        with contextlib.suppress(WorkspaceUnavailableError):
            await self._with_sandbox(Sandbox.delete)

    async def working_dir(self) -> str:
        return await self._with_sandbox(_workspace_of)

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=None, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str | None,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A command that is a string needs shell=True, and a list of words shell=False.")
        box = await self.sandbox()
        with _gone_as_unavailable(box):
            done = await run_command(box, command, cwd=cwd, env=env, timeout=timeout)
            _workspace_of(box)
        stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        if done.status is Status.DENIED:  # a result, so that the model can try another command
            refusal = f"[sandcell] {done.error} {SETTING}\n"
            return CommandResult(exit_code=_REFUSED, stdout=stdout, stderr=stderr + refusal)
        if done.status is Status.TIMEOUT:
            raise WorkspaceTimeoutError(timeout_message(done, timeout), stdout=stdout, stderr=stderr)
        if done.status is Status.CRASHED:
            raise WorkspaceError(" ".join([done.error or "", *done.notes]))
        if done.is_cut:
            limit = len(done.stdout) + len(done.stderr)
            raise WorkspaceOutputLimitError(done.error or "", limit=limit, stdout=stdout, stderr=stderr)
        code, stderr = outcome(done, stderr)
        return CommandResult(exit_code=code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        return await self._with_sandbox(lambda box: box.read_file(path, follow_links=True))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._with_sandbox(lambda box: box.write_file(path, data, follow_links=True))

    async def stat(self, path: str) -> FileEntry:
        return _entry(await self._with_sandbox(lambda box: box.stat(path)))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return [_entry(each) for each in await self._with_sandbox(lambda box: box.list_dir(path))]

    async def exists(self, path: str) -> bool:
        return await self._with_sandbox(lambda box: box.exists(path))

    async def realpath(self, path: str) -> str:
        return await self._with_sandbox(lambda box: box.realpath(path))

    async def make_dir(self, path: str) -> None:
        await self._with_sandbox(lambda box: box.make_dir(path))

    async def remove(self, path: str) -> None:
        await self._with_sandbox(lambda box: box.remove(path))

    async def move(self, src: str, dst: str) -> None:
        await self._with_sandbox(lambda box: box.move(src, dst))

    async def copy(self, src: str, dst: str) -> None:
        await self._with_sandbox(lambda box: box.copy(src, dst))

    async def _with_sandbox(self, work: Callable[[Sandbox], Value]) -> Value:
        box = await self.sandbox()
        with _gone_as_unavailable(box):
            return await in_thread(lambda: work(box))

    def _open(self) -> Sandbox:
        with self._opening:
            if not self._box:
                ref = self._ref or WorkspaceRef(provider=PROVIDER, id=f"workspace-{os.urandom(16).hex()}")
                self._box = _sessions.open(ref.id, self, self._settings(), lambda: self._start(ref.id))
                self._ref = ref
            return self._box

    def _settings(self) -> object:
        """Returns all that must be the same for two backends to share a sandbox."""
        store = self._store.folder if isinstance(self._store, Store) else self._store
        return store and os.path.abspath(os.path.expanduser(store)), self._options

    def _start(self, name: str) -> Sandbox:
        def open_it(create: bool) -> Sandbox:
            return Sandbox(name=name, store=self._store, create=create, **self._options)

        if self._ref or self._store:
            return open_it(create=not self._ref)
        # At a server another process can delete it, and a sandbox that may create would then go on empty.
        with open_it(create=True):
            return open_it(create=False)


@contextlib.contextmanager
def _gone_as_unavailable(box: Sandbox | None = None) -> Iterator[None]:
    try:
        yield
    except (SandboxClosed, SessionNotFound) as error:
        raise WorkspaceUnavailableError(str(error)) from error
    except SessionLost as error:
        if box and box.closed:  # or it is back, at its last stored state
            raise WorkspaceUnavailableError(str(error)) from error
        raise


def _as_store(store: Store | HostPath) -> Store:
    return store if isinstance(store, Store) else Store(store)


def _workspace_of(box: Sandbox) -> str:
    if box.closed:
        raise SandboxClosed("The sandbox is closed.")
    return box.workspace


def _entry(found: FileStat) -> FileEntry:
    return FileEntry(
        name=posixpath.basename(found.path), path=found.path, is_dir=found.is_dir, size=found.size
    )
