"""The Sandbox: a Python session and a terminal behind one boundary."""

import contextlib
import contextvars
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from . import backends
from .approval import Approver
from .backends.jail import Launcher, Spec
from .errors import SandboxError
from .guest.frames import Message
from .guest.packages import LIBRARIES
from .host import sharing
from .host.audit import AuditLog
from .host.call import Call, Rules
from .host.channel import Channel, ChannelClosed
from .host.functions import by_name
from .host.observation import is_plain_path
from .host.sharing import HostPath
from .host.transfer import Transfer
from .limits import Limits, checked_timeout
from .policy import Policy
from .result import Result
from .text import printable

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

OnOutput = Callable[[str], object]
_ERRAND_SECONDS = 120


class Sandbox:
    """Starts when it is made. Safe to share between threads: its calls run one at a time.

    Raises:
        SandboxError: no backend works, a path cannot be shared, or the audit log cannot be written.
        TypeError, ValueError: an argument is wrong.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        files: HostPath | Iterable[HostPath] = (),
        mounts: HostPath | Iterable[HostPath] = (),
        limits: Limits | None = None,
        policy: Policy | None = None,
        image: str | None = None,
        runtime: str | None = None,
        imports: Iterable[str] = (),
        audit: HostPath | None = None,
        functions: Iterable[Any] = (),
        approve: Approver | None = None,
        approve_all: bool = False,
        launcher: Launcher = backends.launch,
    ) -> None:
        if not isinstance(limits, Limits | None) or not isinstance(policy, Policy | None):
            raise TypeError("limits takes Limits(...), and policy Policy(...) or Policy.from_file(path).")
        self.limits = limits or Limits()
        self.policy = policy or Policy()
        self.withheld: list[str] = []
        self._written: dict[str, None] = {}
        self.closed = False
        self._approve, self._launcher = approve, launcher
        self._after_close: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._running: threading.Event | None = None  # set it to stop the call in progress
        self._worker: ThreadPoolExecutor | None = None

        host_functions, log = by_name(functions), AuditLog(audit)
        mounted = sharing.plan_mounts(sharing.as_paths(mounts))
        share = sharing.plan_copy(
            sharing.as_paths(files), self.limits.disk_mb, (mount.name for mount in mounted)
        )
        docs = {name: function.doc for name, function in host_functions.items()}
        self._spec = Spec(self.limits, mounted, image, runtime, list(imports), docs, backend != "auto")
        self._shared: list[sharing.Item] = []
        self.backend = backends.choose(backend, self._spec, self._start)
        self._rules = Rules(
            self.backend, self.limits, self.policy, log, host_functions, approve_all, self._terminal
        )
        try:
            share.withheld += [f"{mount.name}/{path}" for mount in mounted for path in mount.hidden]
            self._copy_in(share)
        except BaseException:
            self.close()
            raise

    def python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Runs a snippet in the session. Ctrl-C, or setting `cancel`, stops it and keeps the session.

        Raises:
            SandboxError: the sandbox is closed, or ended and could not be started again.
        """
        return self._call("python", code, timeout, on_output, approve, cancel)

    def shell(
        self,
        command: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Runs a command if the policy allows all of it. Otherwise like `python`."""
        return self._call("terminal", command, timeout, on_output, approve, cancel)

    async def apython(self, code: str, **options: Any) -> Result:
        """Like `python`. Calls run in the order made; cancelling one stops it and keeps the session."""
        return await self._on_worker(self.python, code, options)

    async def ashell(self, command: str, **options: Any) -> Result:
        return await self._on_worker(self.shell, command, options)

    def interrupt(self) -> None:
        """Stops the call in progress, from any thread."""
        if running := self._running:
            running.set()

    def reset(self) -> None:
        """Drops the variables and ends every process. Files stay."""
        self._errand({"op": "reset"})

    def write_file(self, path: HostPath, data: bytes | str) -> None:
        """Raises OSError if the path is outside the workspace, is a link, or there is no room."""
        with self._turn():
            self._transfer.write(_inside(path), data.encode() if isinstance(data, str) else data)

    def read_file(self, path: HostPath, *, head: int | None = None) -> bytes:
        """The file, or its first `head` bytes. Raises OSError unless it is a regular file of the sandbox."""
        if head is not None and head < 0:
            raise ValueError(f"head must not be negative, and is {head}")
        with self._turn():
            return b"".join(self._transfer.read(_inside(path), head))

    def add(self, *paths: HostPath) -> list[str]:
        """Copies in more files or folders, like `files=`, and returns their names. Raises SandboxError."""
        mounted = (mount.name for mount in self._spec.mounts)
        return self._copy_in(sharing.plan_copy(sharing.as_paths(paths), self.limits.disk_mb, mounted))

    def list_files(self) -> dict[str, int]:
        """The size of each file in the workspace and the mounts, up to 100,000 of them."""
        files = self._errand({"op": "list"}).get("files")
        found = files.items() if isinstance(files, dict) else ()
        return {path: size for path, size in found if is_plain_path(path) and type(size) is int}

    def take_written(self) -> list[str]:
        """The files that calls have made or changed since this was last asked, even calls that raised."""
        with self._lock:
            paths, self._written = list(self._written), {}
        return paths

    def save_files(self, paths: Iterable[str], folder: HostPath) -> list[Path]:
        """Copies files out, numbering any name that is taken. Files that are gone are passed over."""
        with self._turn():
            return self._transfer.save(paths, Path(folder).expanduser())

    def packages(self) -> list[str]:
        """The well-known libraries that a snippet can import."""
        found = self._errand({"op": "packages"}).get("packages")
        return sorted(name for name in LIBRARIES if isinstance(found, list) and name in found)

    def describe_functions(self) -> str:
        return "\n".join(f"{f.name}{f.signature}: {f.doc}" for f in self._rules.functions.values())

    def close(self) -> None:
        """Stops any call, and removes the sandbox with all its files."""
        self.closed = True
        self.interrupt()
        with self._lock, contextlib.suppress(SandboxError):  # an engine that is gone has nothing to remove
            if self._worker:
                self._worker.shutdown(wait=False)
            self._finalizer()
        while self._after_close:
            self._after_close.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _transfer(self) -> Transfer:
        return Transfer(self._errand, self.limits.disk_mb)

    def _start(self, backend: str) -> None:
        jail, config = self._launcher(backend, self._spec)
        self._channel = Channel(jail, config)
        self._finalizer = weakref.finalize(self, _close_if_ours, self._channel, os.getpid())
        self.workspace: str = config["workspace"]
        self._terminal = config["language"] != "strict"

    def _restart(self) -> None:
        self._running = None
        try:
            self._finalizer()
            if not self.closed:
                self._start(self.backend)
                self._transfer.copy_in([item for item in self._shared if os.path.exists(item.source)])
        except SandboxError as error:
            self.close()
            raise SandboxError(f"The sandbox ended, with its variables and files. {error}") from None

    def _copy_in(self, share: sharing.Share) -> list[str]:
        with self._turn():
            self._transfer.copy_in(share.items)
            self._shared += share.items
        if left_out := sorted(share.withheld):
            self.withheld += left_out
            names = printable(", ".join(left_out[:10])) + (
                f" and {len(left_out) - 10} more" * (len(left_out) > 10)
            )
            logging.getLogger("sandcell").warning("Not shared (secrets, special files, links out): %s", names)
        return share.names

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self.closed:
                raise SandboxError("The sandbox is closed.")
            if self._running:  # only the calling thread can get here meanwhile
                raise SandboxError("A callback cannot use the sandbox whose call is waiting for it.")
            yield

    def _call(
        self,
        tool: str,
        text: str,
        timeout: float | None,
        on_output: OnOutput | None,
        approve: Approver | None,
        cancel: threading.Event | None,
    ) -> Result:
        if not isinstance(text, str):
            raise TypeError(f"The input must be text, not {type(text).__name__}.")
        seconds = self.limits.timeout if timeout is None else checked_timeout(timeout)
        with self._turn():
            try:
                self._running = stop = threading.Event()
                call = Call(
                    self._rules,
                    seconds,
                    on_output,
                    approve or self._approve,
                    [stop, cancel or stop],
                    self._written,
                )
                return call.run(self._channel, tool, text, self._restart)
            finally:
                self._running = None

    def _errand(self, request: Message, payload: bytes = b"") -> Message:
        """A request that runs nothing of the model's."""
        with self._turn(), contextlib.suppress(ChannelClosed):
            self._channel.request(request, payload)
            deadline = time.monotonic() + _ERRAND_SECONDS
            while time.monotonic() < deadline:
                if (reply := self._channel.receive()) and reply["op"] == "reply":
                    return reply
        self.close()
        raise SandboxError("The sandbox ended, with its variables and files. Start a new one.")

    async def _on_worker(self, method: Callable[..., Result], text: str, options: dict[str, Any]) -> Result:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if self.closed:
            raise SandboxError("The sandbox is closed.")
        self._worker = self._worker or ThreadPoolExecutor(1, "sandcell")  # one thread keeps the order
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        context = contextvars.copy_context()
        try:
            return await asyncio.wrap_future(
                self._worker.submit(lambda: context.run(method, text, **options))
            )
        except asyncio.CancelledError:
            cancel.set()
            raise


def _inside(path: HostPath) -> str:
    text = path if isinstance(path, str) else Path(path).as_posix()
    if "\0" in text or len(text) > 2000:
        raise ValueError("A path holds no NUL character, and at most 2,000 characters.")
    return text


def _close_if_ours(channel: Channel, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the host must not end its parent's sandbox
        channel.close()
