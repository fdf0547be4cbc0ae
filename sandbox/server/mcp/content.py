"""Turns a sandbox's files and pictures into MCP's content blocks."""

import base64
import codecs
import mimetypes
from urllib.parse import quote

from mcp import types

from ...box import Sandbox
from ...descriptions import figures, withheld
from ...descriptions.names import top_first
from ...descriptions.pictures import MAX_BYTES
from .structured import encodable

_MAX_OFFSET = 20_000_000  # all that comes before it is read into the host's memory
_NOTE_CHARS = 70  # kept free for saying what was left out


def file_blocks(box: Sandbox, path: str, offset: int) -> list[types.ContentBlock]:
    if not 0 <= offset <= _MAX_OFFSET:
        raise ValueError(f"offset must be from 0 to {_MAX_OFFSET}. Further on, use `tail` or Python.")
    limit = box.limits.output_chars
    head = max(MAX_BYTES, 4 * (offset + limit + 1)) + 1  # a character takes up to four bytes
    data = b""
    try:
        data = box.read_file(path, head=head)
    except OSError:
        if not withheld.covers(box, path):
            raise
    if not data and withheld.covers(box, path):  # in a mount, an empty file may stand in its place
        raise ValueError(f"{path} is {withheld.REASON}.")
    if (text := _as_text(data, whole=len(data) < head)) is None:
        if figures.picture_of(data[:8]) or figures.is_oversized(box, path, data):
            return figure_blocks(box, [path], figures.MAX_CHARS)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MB. Compress it or split it.")
        return [_blob(path, data)]
    if offset > len(text):
        raise ValueError(f"{path} has only {len(text)} characters.")
    if len(text) - offset <= limit:
        return [text_block(text[offset:])]
    end = offset + limit - _NOTE_CHARS
    return [text_block(text[offset:end]), text_block(f"[sandcell] More follows: read on with offset={end}.")]


def file_listing(box: Sandbox) -> types.CallToolResult:
    sizes = box.list_files()
    note = withheld.note(box)
    lines = list[str]()
    files = list[dict[str, object]]()
    room = box.limits.output_chars - len(note) - _NOTE_CHARS
    for path in top_first(sizes):
        line = f"{path!r} ({sizes[path]:,} bytes)"
        if (room := room - len(line) - 1) < 0:
            lines.append(f"... and {len(sizes) - len(lines):,} more, which `find` or `ls` can show")
            break
        lines.append(line)
        files.append({"path": encodable(path), "size": sizes[path]})
    text = "\n".join(filter(None, [*lines, note])) or "There are no files."
    listing = {"files": files, "left_out": len(sizes) - len(files), "notes": [note] if note else []}
    return types.CallToolResult(content=[text_block(text)], structured_content=listing)


def figure_blocks(box: Sandbox, paths: list[str], room: int) -> list[types.ContentBlock]:
    shown, notes = figures.fitted(box, paths, room, only_sound=True)
    return [*map(_image, shown), *map(text_block, notes)]


def text_block(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=text)


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"The content is not base64: {error}") from None


def _image(picture: figures.Picture) -> types.ImageContent:
    return types.ImageContent(type="image", data=picture.base64, mime_type=picture.kind)


def _as_text(data: bytes, whole: bool) -> str | None:
    try:
        return None if b"\0" in data else codecs.getincrementaldecoder("utf-8")().decode(data, final=whole)
    except UnicodeDecodeError:
        return None


def _blob(path: str, data: bytes) -> types.EmbeddedResource:
    blob = types.BlobResourceContents(
        uri=f"sandcell:///{quote(path.lstrip('/'))}",
        mime_type=mimetypes.guess_type(path)[0] or "application/octet-stream",
        blob=base64.b64encode(data).decode(),
    )
    return types.EmbeddedResource(type="resource", resource=blob)
