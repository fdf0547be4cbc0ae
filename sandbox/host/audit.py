"""The audit log: one JSON line a call. The format is in docs/security.md.

A change to it needs a new VERSION, unless it only adds a field or a tool.
"""

import contextlib
import json
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal

from ..errors import AuditFailed

VERSION = 1
OnCall = Callable[[str, float], object]  # given a status and the seconds
_OUTCOME_WIDTH = 64
_PATH_CHARS = 4096  # no file has a longer one
_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def _outcome(status: str, duration: float | None) -> bytes:
    """The end of a line. It has a fixed width, so that the result can replace "started" in place."""
    return json.dumps({"status": status, "duration": duration})[1:].encode().ljust(_OUTCOME_WIDTH)


def _is_lasting(tool: str, verdict: str) -> bool:
    """Says whether a person was asked, or the act reaches beyond the sandbox's variables and files."""
    return verdict != "refused" and (verdict != "allowed" or tool not in ("python", "terminal"))


class AuditLog:
    """Writes a line for each call, or nothing with no path. Raises SandboxError if it cannot write."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._id = os.urandom(6).hex()
        self._lock = threading.Lock()
        self.lasting_acts = 0  # a count of the recorded acts that no rewind undoes, kept even with no path
        self.assign(path)

    def assign(
        self,
        path: str | os.PathLike[str] | None,
        token_name: str | None = None,
        on_call: OnCall | None = None,
        session: str | None = None,
    ) -> None:
        """Sets where later calls are recorded. A server does so when it gives a sandbox to a client.

        Args:
            token_name: the name of that client's token, for each line.
            on_call: hears how each call ended.
            session: the name or the id of that client's session, for each line.
        """
        self.path = None if path is None else os.path.abspath(os.path.expanduser(path))
        self.on_call = on_call
        self._token_name = token_name
        self._session = session
        if self.path:
            with self._open():
                pass

    @contextlib.contextmanager
    def record(self, backend: str, tool: str, text: str, verdict: str) -> Iterator[Callable[[str], None]]:
        """Puts the call on disk, then yields a function that takes its status."""
        if _is_lasting(tool, verdict):
            self.lasting_acts += 1
        if not self.path:
            yield lambda status: None
            return
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"version": VERSION, "time": now, "sandbox": self._id, "backend": backend, "tool": tool}
        if self._token_name:
            entry["token_name"] = self._token_name
        if self._session:
            entry["session"] = self._session
        # ASCII only, so that no input can act on the terminal of whoever reads the log.
        line = (
            json.dumps({**entry, "input": text, "verdict": verdict})[:-1].replace("\x7f", "\\u007f").encode()
        )
        line += b", " + _outcome("started", None) + b"\n"
        with self._open() as (appending, patching):
            if os.fstat(patching).st_size and os.lseek(patching, -1, os.SEEK_END) >= 0:
                line = line if os.read(patching, 1) == b"\n" else b"\n" + line  # after a torn line
            with self._lock, self._failing_closed():
                if os.write(appending, line) != len(line):
                    raise OSError("the disk is full")
                os.fsync(appending)
            os.lseek(patching, os.lseek(appending, 0, os.SEEK_CUR) - _OUTCOME_WIDTH - 1, os.SEEK_SET)
            statuses = ["interrupted"]
            started = time.monotonic()
            try:
                yield statuses.append
            finally:
                os.write(patching, _outcome(statuses[-1], round(time.monotonic() - started, 6)))

    @contextlib.contextmanager
    def record_transfer(
        self, backend: str, tool: Literal["upload", "download"], paths: Iterable[str]
    ) -> Iterator[Callable[[str], None]]:
        """Like `record`, for files that a server's client moves. If the block raises, it has failed."""
        text = "\n".join(path[:_PATH_CHARS] for path in paths)
        with self.record(backend, tool, text, "allowed") as log:
            log("ok")
            try:
                yield log
            except BaseException:
                log("error")
                raise

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[int, int]]:
        """Opens the log twice, because a descriptor that appends cannot write anywhere else."""
        assert self.path
        with contextlib.ExitStack() as stack:
            with self._failing_closed():
                appending = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | _FLAGS, 0o600)
                stack.callback(os.close, appending)
                if not stat.S_ISREG(os.fstat(appending).st_mode):
                    raise OSError("it is not a regular file")
                os.chmod(self.path, 0o600)
                patching = os.open(self.path, os.O_RDWR | _FLAGS)
                stack.callback(os.close, patching)
            yield appending, patching

    @contextlib.contextmanager
    def _failing_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AuditFailed(f"Cannot write the audit log {self.path}: {error.strerror or error}") from None
