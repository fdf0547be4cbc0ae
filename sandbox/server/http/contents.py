"""The reading half of Jupyter's contents API, and its `/files/`.

Jupyter's kernels share one folder, and ours each have their own. So a path starts with a kernel's id, which
a token that has only one kernel may leave out.
"""

import base64
import codecs
import contextlib
import json
import mimetypes
import os
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import IO, Any, Literal

from fastapi import APIRouter
from starlette.responses import Response

from ..names import KERNEL
from ..refusals import RequestRefused
from ..session import ServerSession
from ..workers import in_thread
from .client import Client, HttpClient
from .errors import NoSuchFile
from .models import Reply
from .streaming import ClosingStream
from .transfers import BYTES, attachment, check_path, fetch, read_pieces

_KERNEL_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

JsonObject = dict[str, Any]
Kind = Literal["file", "directory"]
Format = Literal["text", "base64"]

router = APIRouter(include_in_schema=False)  # Jupyter describes these


@router.get("/files/{path:path}")
async def download(client: Client, path: str) -> Response:
    kernel, inside = _locate(client, path)
    return attachment(await fetch(kernel, inside, client.spool), inside)


@router.get("/api/contents")
@router.get("/api/contents/{path:path}")
async def get_contents(
    client: Client,
    path: str = "",
    type: Kind | None = None,
    format: Format | None = None,
    content: bool = True,
) -> Response:
    path = path.strip("/")
    if not path and len(kernels := client.manager.list(client.owner, KERNEL)) != 1:
        folders = [_model(each.id, each.last_used, None) for each in kernels]
        return _folder(
            _model("", max((each.last_used for each in kernels), default=0), None), folders, content
        )
    kernel, inside = _locate(client, path)
    if inside:
        check_path(inside)
    changed = kernel.last_used
    async with kernel.use() as box:
        sizes = await in_thread(box.list_files)
    children = await in_thread(_children, sizes, inside)
    if children or not inside:
        if type == "file":
            raise RequestRefused(f"{path[:200]!r} is a folder, and not a file.")
        entries = [_model(f"{path}/{name}".lstrip("/"), changed, size) for name, size in children.items()]
        return await in_thread(_folder, _model(path, changed, None), entries, content)
    if inside not in sizes and (type == "directory" or not content):
        raise NoSuchFile(f"The kernel has no file or folder {path[:200]!r}.")
    if type == "directory":
        raise RequestRefused(f"{path[:200]!r} is a file, and not a folder.")
    if not content:
        return _json(_model(path, changed, sizes[inside]))
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(await fetch(kernel, inside, client.spool))
        model = _model(path, changed, file.seek(0, os.SEEK_END))
        is_text = format != "base64" and await _is_utf8(file)
        if format == "text" and not is_text:
            raise RequestRefused(f"{path[:200]!r} is not UTF-8. Ask for the format base64.")
        model["format"] = "text" if is_text else "base64"
        model["mimetype"] = model["mimetype"] or ("text/plain" if is_text else BYTES)
        return ClosingStream(_with_content(model, file), stack.pop_all().close, {}, "application/json")


def _locate(client: HttpClient, path: str) -> tuple[ServerSession, str]:
    """Returns the token's kernel that a path is in, and the path inside it. Raises RequestRefused."""
    first, _, rest = path.partition("/")
    if _KERNEL_ID.fullmatch(first):
        return client.manager.get(client.owner, KERNEL, first), rest
    if not (kernels := client.manager.list(client.owner, KERNEL)):
        raise NoSuchFile("The token has no kernel, and a kernel's files end with it.")
    if len(kernels) > 1:
        raise RequestRefused("The token has several kernels. Start the path with one's id and a slash.")
    return kernels[0], path


def _children(sizes: dict[str, int], folder: str) -> dict[str, int | None]:
    """Returns the size of each file in a folder, and None for each folder in it."""
    prefix = f"{folder}/" if folder else ""
    children: dict[str, int | None] = {}
    for path in sorted(path for path in sizes if path.startswith(prefix)):
        name, slash, _ = path.removeprefix(prefix).partition("/")
        children[name] = None if slash else sizes[path]
    return children


def _model(path: str, changed: float, size: int | None) -> JsonObject:
    """Describes a file, or a folder if it has no size. A notebook is a plain file, so no client trusts it."""
    time = datetime.fromtimestamp(changed, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {
        "name": path.rpartition("/")[2],
        "path": path,
        "type": "directory" if size is None else "file",
        "writable": False,
        "created": time,
        "last_modified": time,
        "size": size,
        "mimetype": None if size is None else mimetypes.guess_type(f"/{path}")[0],
        "format": None,
        "content": None,
        "hash": None,
        "hash_algorithm": None,
    }


def _folder(model: JsonObject, entries: list[JsonObject], wants_content: bool) -> Response:
    return _json(model | {"format": "json", "content": entries} if wants_content else model)


def _json(model: JsonObject) -> Response:
    return Reply(200, json.dumps(model).encode()).response()


async def _is_utf8(file: IO[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        async for piece in read_pieces(file):
            decoder.decode(piece)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


async def _with_content(model: JsonObject, file: IO[bytes]) -> AsyncIterator[bytes]:
    """Yields a file's model as JSON, with its content a piece at a time."""
    fields = {key: value for key, value in model.items() if key != "content"}
    yield json.dumps(fields).removesuffix("}").encode() + b', "content": "'
    decoder = codecs.getincrementaldecoder("utf-8")()
    async for piece in read_pieces(file):
        if model["format"] == "text":
            yield json.dumps(decoder.decode(piece))[1:-1].encode()
        else:
            yield base64.b64encode(piece)
    yield b'"}'
