"""An MCP server on standard input and output: one sandbox, for as long as the client stays."""

# ruff: noqa: E402
import asyncio
import base64
import contextlib
import mimetypes
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any, Literal
from urllib.parse import quote

from sandbox import Result, Sandbox, SandboxError
from sandbox.extras import require
from sandbox.text import printable

require("mcp", extra="mcp")

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

_MOST_FIGURES = 4
_MOST_BYTES = 4 << 20  # of one file or figure on its way out
_MOST_LISTED = 500
_IMAGE_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg"}


def serve(**sandbox_options: Any) -> None:
    """Serves until the client closes the stream. Raises SandboxError if no sandbox can be started."""
    with Sandbox(**sandbox_options) as box:
        create_server(box).run("stdio")


def create_server(box: Sandbox) -> MCPServer:
    server = MCPServer("sandcell", version=version("sandcell"), log_level="WARNING")
    closed_world = types.ToolAnnotations(open_world_hint=False)
    reads = types.ToolAnnotations(open_world_hint=False, read_only_hint=True)
    queue = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn() -> AsyncIterator[None]:
        """Calls run in the order sent, and a failure reaches the model with its cause."""
        async with queue:
            try:
                yield
            except (OSError, ValueError, SandboxError) as error:
                raise ToolError(printable(str(error))) from None

    libraries = ", ".join(["the standard library", *box.packages()])

    @server.tool(
        description=f"Run Python in a sandbox with no network. It has {libraries}. Variables and files last "
        "between calls. Returns what is printed, the value of the last expression, and Matplotlib figures.",
        annotations=closed_world,
    )
    async def python(code: str) -> types.CallToolResult:
        async with turn():
            return await asyncio.to_thread(_reply, box, await box.apython(code))

    @server.tool(
        description=f"Run a bash command in the sandbox. {box.policy.describe()}", annotations=closed_world
    )
    async def terminal(command: str) -> types.CallToolResult:
        async with turn():
            return await asyncio.to_thread(_reply, box, await box.ashell(command))

    @server.tool(annotations=closed_world, structured_output=False)
    async def write_file(path: str, content: str, encoding: Literal["utf-8", "base64"] = "utf-8") -> str:
        """Put a file in the sandbox's working directory, replacing any of that name. Binary needs base64."""
        async with turn():
            data = content.encode() if encoding == "utf-8" else _from_base64(content)
            await asyncio.to_thread(box.write_file, path, data)
        return f"Wrote {len(data):,} bytes."

    @server.tool(annotations=reads)
    async def read_file(path: str) -> types.CallToolResult:
        """Get a whole file of up to 4 MB from the sandbox: as text, as an image, or else as base64."""
        async with turn():
            data = await asyncio.to_thread(box.read_file, path, head=_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                raise ValueError(f"{path} is larger than {_MOST_BYTES >> 20} MB. Compress it or split it.")
        return types.CallToolResult(content=[_image(data) or _text_or_blob(path, data)])

    @server.tool(annotations=reads, structured_output=False)
    async def list_files() -> str:
        """List the files in the sandbox's working directory, with their sizes."""
        async with turn():
            sizes = await asyncio.to_thread(box.list_files)
        lines = [f"{path!r} ({size:,} bytes)" for path, size in list(sizes.items())[:_MOST_LISTED]]
        more = [f"... and {len(sizes) - len(lines):,} more"] * (len(sizes) > len(lines))
        return "\n".join(lines + more) or "There are no files."

    return server


def _reply(box: Sandbox, result: Result) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=result.observation)]
    pictures = [path for path in result.files if path.lower().endswith((".png", ".jpg", ".jpeg"))]
    for path in pictures[:_MOST_FIGURES]:
        with contextlib.suppress(OSError):
            data = box.read_file(path, head=_MOST_BYTES + 1)
            if len(data) <= _MOST_BYTES and (image := _image(data)):
                content.append(image)
    return types.CallToolResult(content=content, is_error=not result.ok)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"The content is not base64: {error}") from None


def _image(data: bytes) -> types.ImageContent | None:
    kind = next((kind for magic, kind in _IMAGE_TYPES.items() if data.startswith(magic)), None)
    return (
        types.ImageContent(type="image", data=base64.b64encode(data).decode(), mime_type=kind)
        if kind
        else None
    )


def _text_or_blob(path: str, data: bytes) -> types.ContentBlock:
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return types.TextContent(type="text", text=data.decode())
    blob = types.BlobResourceContents(
        uri=f"sandcell:///{quote(path.lstrip('/'))}",
        mime_type=mimetypes.guess_type(path)[0] or "application/octet-stream",
        blob=base64.b64encode(data).decode(),
    )
    return types.EmbeddedResource(type="resource", resource=blob)
