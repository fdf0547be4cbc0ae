"""What every route that moves a sandbox's files shares: the checks, the errors and the way of a download."""

import contextlib
import errno
import os
from collections.abc import AsyncIterator, Iterator
from typing import IO, BinaryIO, cast
from urllib.parse import quote

from starlette.responses import Response

from ...box import Sandbox
from ...host.observation import is_plain_path
from ..refusals import RequestRefused
from ..session import ServerSession
from ..workers import in_thread
from .errors import BadFile, NoRoom, NoSuchFile
from .spool import Spool, SpooledFile
from .streaming import ClosingStream

BYTES = "application/octet-stream"
# With these, no browser shows a sandbox's bytes as a page of the server's origin.
INERT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
}
_PIECE = 3 << 16  # pieces of a multiple of three bytes can be made base64 one by one


async def fetch(session: ServerSession, path: str, spool: Spool) -> SpooledFile:
    """Copies a file out of a session, and logs that. The caller closes the copy. Raises SandboxError."""

    def read(box: Sandbox) -> None:
        with explained(path), box.core.rules.audit.record_transfer(box.backend, "download", [path]):
            box.core.files.read_into(path, cast(BinaryIO, file))

    check_path(path)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(SpooledFile(spool))
        async with session.use() as box:
            await in_thread(read, box)
        stack.pop_all()
    return file


def attachment(file: IO[bytes], path: str) -> Response:
    """Returns a response that sends a file as one of no particular type, and then closes it."""
    headers = INERT_HEADERS | {
        "Content-Length": str(file.seek(0, os.SEEK_END)),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quoted_name(path)}",
    }
    return ClosingStream(read_pieces(file), file.close, headers, BYTES)


def quoted_name(path: str) -> str:
    """Returns a path's last part as an address or a header may hold it."""
    return quote(path.rpartition("/")[2], errors="replace")


async def read_pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while piece := await in_thread(file.read, _PIECE):
        yield piece


def check_path(path: str) -> None:
    if not is_plain_path(path) or len(path.encode(errors="surrogatepass")) > 4096:
        raise RequestRefused(
            "A file's path is relative to the workspace, has at most 4,096 bytes, "
            "and has no part that is empty, `.` or `..`."
        )


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns the sandbox's word on a file into a refusal."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise NoSuchFile(f"The session has no file {path[:200]!r}.") from None
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG) else BadFile
        raise kind(f"{path[:200]!r}: {error.strerror or error}.") from None
