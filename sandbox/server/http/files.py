"""The routes for a session's files."""

import heapq
from typing import Annotated, BinaryIO, cast

from fastapi import APIRouter, Path
from starlette.responses import Response

from ...box import Sandbox
from ...text import printable
from ..refusals import RequestRefused
from ..workers import in_thread
from .client import SESSION, After, Client, Limit, Name
from .errors import NoRoom
from .models import NO_CONTENT, File, FilePage, Reply
from .spool import SpooledFile
from .streaming import pieces_of
from .transfers import BYTES, attachment, check_path, explained, fetch

_CONTENT = {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}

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
    check_path(path)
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
            with explained(path), box.core.rules.audit.record_transfer(box.backend, "upload", [path]):
                box.core.files.write_from(path, cast(BinaryIO, file))
            return Reply.of(File(path=path, size=size))

        return await client.change(await client.open(name), None, None, write)


@router.get("/{path:path}", response_class=Response, responses={200: _CONTENT})
async def read_file(client: Client, name: Name, path: FilePath) -> Response:
    """Returns the file's bytes, as an attachment of no particular type. It waits for no running call."""
    check_path(path)
    return attachment(await fetch(client.session(name), path, client.spool), path)


@router.delete("/{path:path}", status_code=204)
async def delete_file(client: Client, name: Name, path: FilePath) -> Response:
    """Removes a file or a link, but no folder."""
    check_path(path)

    def remove(box: Sandbox) -> Reply:
        with explained(path), box.core.rules.audit.record(box.backend, "delete", path, "allowed") as log:
            log("error")
            box.call_isolated(_unlink, box.workspace, path)
            log("ok")
        return NO_CONTENT

    return await client.change(client.session(name), None, None, remove)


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
