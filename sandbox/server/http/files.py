"""The routes for a session's files."""

import contextlib
import errno
import heapq
import os
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, BinaryIO, cast
from urllib.parse import quote

from fastapi import APIRouter, Path
from starlette.responses import Response

from ...box import Sandbox
from ...host.observation import is_plain_path
from ...text import printable
from ..refusals import RequestRefused
from ..workers import in_thread
from .client import SESSION, After, Client, Limit, Name
from .errors import BadFile, NoRoom, NoSuchFile
from .models import NO_CONTENT, File, FilePage, Reply
from .spool import SpooledFile
from .streaming import ClosingStream, pieces_of

_BYTES = "application/octet-stream"
_CONTENT = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}
_PIECE = 256 << 10

FilePath = Annotated[str, Path(description="Relative to the workspace. Its slashes may be escaped or not.")]

router = APIRouter(prefix=f"{SESSION}/files", tags=["files"])


@router.get("", response_model=FilePage)
async def list_files(client: Client, name: Name, after: After = "", limit: Limit = 100) -> Response:
    """Lists the files in the order of their paths, from among at most 100,000."""

    def page_of(box: Sandbox) -> FilePage:
        sizes = box.list_files()
        paths = heapq.nsmallest(limit + 1, (path for path in sizes if _cursor(path) > after), key=_cursor)
        return FilePage(
            files=[File(path=path, size=sizes[path]) for path in paths[:limit]],
            next=_cursor(paths[limit - 1]) if len(paths) > limit else None,
            notes=[printable(note) for note in box.core.connection.pending.in_words()],
        )

    async with client.session(name).use() as box:
        return Reply.of(await in_thread(page_of, box)).response()


@router.put("/{path:path}", response_model=File, openapi_extra={"requestBody": _CONTENT})
async def write_file(client: Client, name: Name, path: FilePath) -> Response:
    """Writes all of the file, or else leaves it as it was. It makes the session and folders if need be."""
    _check(path)
    headers = client.request.headers
    if headers.get("content-encoding", "identity") != "identity" or "content-range" in headers:
        raise RequestRefused("Send the whole file as it is, with no Content-Encoding or Content-Range.")
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestRefused("Send the file's own bytes as the body, and not a form.")
    disk_mb = client.manager.limits.disk_mb
    too_large = NoRoom(f"A session's files may hold {disk_mb:,} MB (--disk-mb).")
    if int(headers.get("content-length", 0)) > disk_mb << 20:
        raise too_large
    with SpooledFile(client.spool) as file:
        size = 0
        async for piece in pieces_of(client.request):
            if (size := size + len(piece)) > disk_mb << 20:
                raise too_large
            await in_thread(file.write, piece)

        def write(box: Sandbox) -> Reply:
            with _explained(path), box.core.rules.audit.record_transfer(box.backend, "upload", [path]):
                box.core.files.write_from(path, cast(BinaryIO, file))
            return Reply.of(File(path=path, size=size))

        return await client.change(await client.open(name), None, None, write)


@router.get("/{path:path}", response_class=Response, responses={200: _CONTENT})
async def read_file(client: Client, name: Name, path: FilePath) -> Response:
    """Returns the file's bytes, as an attachment of no particular type. It waits for no running call."""
    _check(path)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(SpooledFile(client.spool))
        async with client.session(name).use() as box:
            await in_thread(_read, box, path, cast(BinaryIO, file))
        headers = {
            "Content-Length": str(file.tell()),
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2])}",
        }
        file.seek(0)

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await in_thread(file.read, _PIECE):
                yield piece

        return ClosingStream(pieces(), stack.pop_all().close, headers, _BYTES)


@router.delete("/{path:path}", status_code=204)
async def delete_file(client: Client, name: Name, path: FilePath) -> Response:
    """Removes a file or a link, but no folder."""
    _check(path)

    def remove(box: Sandbox) -> Reply:
        with _explained(path), box.core.rules.audit.record(box.backend, "delete", path, "allowed") as log:
            log("error")
            box.call_isolated(_unlink, box.workspace, path)
            log("ok")
        return NO_CONTENT

    return await client.change(client.session(name), None, None, remove)


def _read(box: Sandbox, path: str, target: BinaryIO) -> None:
    with _explained(path), box.core.rules.audit.record_transfer(box.backend, "download", [path]):
        box.core.files.read_into(path, target)


def _unlink(workspace: str, path: str) -> None:
    """Runs in the sandbox. Like a read or a write, it follows no link."""
    import errno
    import os

    folder = os.path.join(os.path.realpath(workspace), *path.split("/")[:-1])
    if os.path.realpath(folder) != folder:
        raise OSError(errno.EACCES, "A symbolic link is never followed")
    os.unlink(os.path.join(workspace, path))


def _cursor(path: str) -> str:
    """Returns a path in a form that a query can carry, even if its name is not UTF-8."""
    return path.encode(errors="backslashreplace").decode()


def _check(path: str) -> None:
    if not is_plain_path(path) or len(os.fsencode(path)) > 4096:
        raise RequestRefused(
            "A file's path is relative to the workspace, has at most 4,096 bytes, "
            "and has no part that is empty, `.` or `..`."
        )


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    """Turns the sandbox's word on a file into a refusal."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise NoSuchFile(f"The session has no file {path[:200]!r}.") from None
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG) else BadFile
        raise kind(f"{path[:200]!r}: {error.strerror or error}.") from None
