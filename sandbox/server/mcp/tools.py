"""The MCP tools, and their server on standard input and output, which has one sandbox."""

# ruff: noqa: E402
import asyncio
import base64
import codecs
import contextlib
import json
import mimetypes
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack
from urllib.parse import quote

from ...approval import Approver
from ...box import Sandbox
from ...errors import SandboxError
from ...extras import require
from ...options import SandboxOptions
from ...result import Result
from ...text import printable

require("mcp", extra="mcp")

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from ...descriptions import figures, pictures, withheld
from ...descriptions.abilities import libraries
from ...descriptions.names import top_first
from ...descriptions.pictures import MOST_BYTES
from .elicitation import Asker, Reply

_MOST_FIGURES, _MOST_LINKS = 4, 20
_MOST_OFFSET = 20_000_000  # all that comes before it is read into the host's memory
_NOTE_CHARS = 70  # kept free for saying what was left out


def serve(output: str | Path | None = None, **options: Unpack[SandboxOptions]) -> None:
    """Serves until the client closes the stream. Raises SandboxError if no sandbox can be started."""
    with Sandbox(**options) as box:
        create_server(box, output).run("stdio")


def create_server(box: Sandbox, output: str | Path | None = None) -> MCPServer:
    """What each step makes is saved in the folder `output`, if there is one, and its result links to it."""
    desk = Desk(lambda: contextlib.nullcontext(box))
    desk.outbox = None if output is None else _Outbox(box, output)
    return with_tools(Description.of(box), lambda context: desk)


class Description(NamedTuple):
    """What a model is told of the sandbox."""

    libraries: str
    terminal: str
    withheld: str

    @classmethod
    def of(cls, box: Sandbox) -> "Description":
        return cls(libraries(box), box.describe_terminal(), withheld.note(box))


class Desk:
    """What the tools keep for one sandbox, which `use` lends for each call."""

    def __init__(self, use: Callable[[], contextlib.AbstractAsyncContextManager[Sandbox]]) -> None:
        self._use = use
        self._in_order = asyncio.Lock()  # for all that changes the sandbox
        self._writing = asyncio.Lock()  # a read waits for a write that is under way, and for no step
        self._reminder, self._asker = withheld.Reminder(), Asker()
        self.outbox: _Outbox | None = None

    async def step(
        self, context: Context[Any, Any], run: Callable[..., Awaitable[Result]], text: str
    ) -> Reply:
        async def work(approve: Approver | None) -> types.CallToolResult:
            async with self._sandbox() as box, self._in_order:
                result = await run(box, text, approve=approve)
                said = _text(result.observation + self._reminder.after(box, text, result))
                more = []
                if result.files or self.outbox:
                    more = await asyncio.to_thread(lambda: self._made(box, result, said))
            return types.CallToolResult(content=[said, *more], is_error=not result.ok)

        return await self._asker.run(context, work)

    async def write(self, path: str, content: str, encoding: str) -> types.CallToolResult:
        def put(box: Sandbox) -> list[types.ContentBlock]:
            box.write_file(path, data := content.encode() if encoding == "utf-8" else _from_base64(content))
            return [_text(f"Wrote {len(data):,} bytes."), *self._save(path.removeprefix(f"{box.workspace}/"))]

        self._asker.move_on()
        async with self._sandbox() as box, self._in_order, self._writing:
            return await asyncio.to_thread(_with_notes, put, box)

    async def look(self, read: Callable[[Sandbox], list[types.ContentBlock]]) -> types.CallToolResult:
        async with self._sandbox() as box, self._writing:
            return await asyncio.to_thread(_with_notes, read, box)

    def close(self) -> None:
        self._asker.move_on()

    def _made(self, box: Sandbox, result: Result, said: types.TextContent) -> list[types.ContentBlock]:
        """What a step made: its pictures, in the room that the rest of its result leaves, and its files."""
        saved = self._save()
        room = figures.MOST_CHARS - len(
            json.dumps([block.model_dump(mode="json") for block in (said, *saved)])
        )
        return [*_figures(box, pictures.made_by(result)[:_MOST_FIGURES], room), *saved]

    def _save(self, *more: str) -> list[types.ContentBlock]:
        return self.outbox.save(*more) if self.outbox else []

    @contextlib.asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[Sandbox]:
        """A failure reaches the model with its cause."""
        try:
            async with self._use() as box:
                yield box
        except (OSError, ValueError, SandboxError) as error:
            raise ToolError("\n".join([printable(str(error)), *getattr(error, "__notes__", ())])) from None


def _with_notes(work: Callable[[Sandbox], list[types.ContentBlock]], box: Sandbox) -> types.CallToolResult:
    """Does work that has no Result of its own to tell what a restart or a restore has lost."""
    try:
        content = work(box)
    except (OSError, ValueError) as error:
        for note in box.take_notes():
            error.add_note(f"[sandcell] {note}")
        raise
    return types.CallToolResult(content=[*content, *(_text(f"[sandcell] {n}") for n in box.take_notes())])


def with_tools(description: Description, desk_of: Callable[[Context[Any, Any]], Desk]) -> MCPServer:
    server = MCPServer(
        "sandcell",
        version=version("sandcell"),
        log_level=None,  # it would take over the root logger
        subscriptions=False,  # the tools never change, and a listener would keep a server from stopping
        instructions=description.withheld or None,
    )
    closed_world = types.ToolAnnotations(open_world_hint=False)
    reads = types.ToolAnnotations(open_world_hint=False, read_only_hint=True)

    @server.tool(
        description=f"Run Python in a sandbox with no network. It has {description.libraries}. Variables and "
        "files last between calls. Returns what is printed, the value of the last expression, and Matplotlib "
        "figures.",
        annotations=closed_world,
    )
    async def python(code: str, context: Context[Any, Any]) -> Reply:
        return await desk_of(context).step(context, Sandbox.apython, code)

    @server.tool(
        description=f"Run a bash command in the sandbox. {description.terminal}", annotations=closed_world
    )
    async def terminal(command: str, context: Context[Any, Any]) -> Reply:
        return await desk_of(context).step(context, Sandbox.ashell, command)

    @server.tool(annotations=closed_world)
    async def write_file(
        path: str, content: str, context: Context[Any, Any], encoding: Literal["utf-8", "base64"] = "utf-8"
    ) -> types.CallToolResult:
        """Put a file in the sandbox's working directory, replacing any of that name. Binary needs base64."""
        return await desk_of(context).write(path, content, encoding)

    @server.tool(annotations=reads)
    async def read_file(path: str, context: Context[Any, Any], offset: int = 0) -> types.CallToolResult:
        """Get a file from the sandbox. Long text comes in parts: `offset` is the character to start at.

        A large image is scaled down. Any other file of up to 4 MB comes whole, as base64.
        """
        return await desk_of(context).look(lambda box: _read(box, path, offset))

    @server.tool(annotations=reads)
    async def list_files(context: Context[Any, Any]) -> types.CallToolResult:
        """List the files in the sandbox's working directory, with their sizes."""
        return await desk_of(context).look(lambda box: [_text(_listing(box))])

    return server


class _Outbox:
    def __init__(self, box: Sandbox, folder: str | Path) -> None:
        self._box = box
        self._folder = Path(folder).expanduser().absolute()
        self._unsaved: set[str] = set()  # outlasts a save that fails

    def save(self, *more: str) -> list[types.ContentBlock]:
        """Not every client shows a link, so the paths are in words too."""
        try:
            self._unsaved |= {
                *self._box.take_written(),
                *(posixpath.normpath(p) for p in more if p[:1] != "/"),
            }
            saved = self._box.save_files(sorted(self._unsaved), self._folder) if self._unsaved else []
        except (OSError, SandboxError) as error:
            return [_text(printable(f"[sandcell] The files could not be saved for the user: {error}"))]
        self._unsaved.clear()
        if not (shown := saved[:_MOST_LINKS]):
            return []
        names = ", ".join(map(str, shown))
        if more_saved := len(saved) - len(shown):
            names += f" and {more_saved:,} more"
        return [_text(printable(f"[sandcell] Saved for the user: {names}")), *map(_link, shown)]


def _link(path: Path) -> types.ResourceLink:
    kind, size = mimetypes.guess_type(path.name)[0], path.stat().st_size
    return types.ResourceLink(
        type="resource_link", uri=path.as_uri(), name=printable(path.name), mime_type=kind, size=size
    )


def _read(box: Sandbox, path: str, offset: int) -> list[types.ContentBlock]:
    if not 0 <= offset <= _MOST_OFFSET:
        raise ValueError(f"offset must be from 0 to {_MOST_OFFSET}. Further on, use `tail` or Python.")
    limit = box.limits.output_chars
    head = max(MOST_BYTES, 4 * (offset + limit + 1)) + 1  # a character takes up to four bytes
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
            return _figures(box, [path], figures.MOST_CHARS)
        if len(data) > MOST_BYTES:
            raise ValueError(f"{path} is larger than {MOST_BYTES >> 20} MB. Compress it or split it.")
        return [_blob(path, data)]
    if offset > len(text):
        raise ValueError(f"{path} has only {len(text)} characters.")
    if len(text) - offset <= limit:
        return [_text(text[offset:])]
    end = offset + limit - _NOTE_CHARS
    return [_text(text[offset:end]), _text(f"[sandcell] More follows: read on with offset={end}.")]


def _listing(box: Sandbox) -> str:
    sizes, note = box.list_files(), withheld.note(box)
    lines, room = list[str](), box.limits.output_chars - len(note) - _NOTE_CHARS
    for path in top_first(sizes):
        line = f"{path!r} ({sizes[path]:,} bytes)"
        if (room := room - len(line) - 1) < 0:
            lines.append(f"... and {len(sizes) - len(lines):,} more, which `find` or `ls` can show")
            break
        lines.append(line)
    return "\n".join(filter(None, [*lines, note])) or "There are no files."


def _figures(box: Sandbox, paths: list[str], room: int) -> list[types.ContentBlock]:
    shown, notes = figures.fitted(box, paths, room, only_sound=True)
    return [*map(_image, shown), *map(_text, notes)]


def _text(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=text)


def _from_base64(text: str) -> bytes:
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
