"""Defines the MCP tools: their names, their arguments and what a model is told of them."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any, Literal, NamedTuple

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

from ...box import Sandbox
from ...descriptions import withheld
from ...descriptions.abilities import functions_note, libraries, project_note
from .content import file_listing
from .runner import ToolRunner
from .structured import CallReport, FileListing, WrittenFile

_CallReply = Annotated[types.CallToolResult, CallReport] | types.InputRequiredResult


class SandboxDescription(NamedTuple):
    """What a model is told of the sandbox."""

    libraries: str
    terminal: str
    withheld: str
    functions: str
    project: str
    network: str
    has_network: bool

    @classmethod
    def of(cls, box: Sandbox) -> "SandboxDescription":
        return cls(
            libraries(box),
            box.describe_terminal(),
            withheld.note(box),
            functions_note(box),
            project_note(box),
            box.describe_network(),
            not box.core.network.is_shut,
        )


def server_with_tools(
    description: SandboxDescription, runner_of: Callable[[Context[Any, Any]], ToolRunner]
) -> MCPServer:
    """Makes an MCP server with the tools. `runner_of` finds the runner for a request's sandbox."""
    server = MCPServer(
        "sandcell",
        version=version("sandcell"),
        log_level=None,  # it would take over the root logger
        subscriptions=False,  # the tools never change, and a listener would keep a server from stopping
        instructions=f"{description.project}\n{description.withheld}".strip() or None,
    )
    closed_world = types.ToolAnnotations(open_world_hint=False)
    runs = types.ToolAnnotations(open_world_hint=description.has_network)
    reads = types.ToolAnnotations(open_world_hint=False, read_only_hint=True)

    @server.tool(
        description=f"Run Python in a sandbox. It has {description.libraries}. {description.network} "
        "Variables and files last between calls. Returns what is printed, the value of the last expression, "
        f"and Matplotlib figures. {description.functions}".rstrip(),
        annotations=runs,
    )
    async def python(code: str, context: Context[Any, Any]) -> _CallReply:
        return await runner_of(context).run_call(context, Sandbox.apython, code)

    @server.tool(description=f"Run a bash command in the sandbox. {description.terminal}", annotations=runs)
    async def terminal(command: str, context: Context[Any, Any]) -> _CallReply:
        return await runner_of(context).run_call(context, Sandbox.ashell, command)

    @server.tool(annotations=closed_world)
    async def write_file(
        path: str, content: str, context: Context[Any, Any], encoding: Literal["utf-8", "base64"] = "utf-8"
    ) -> Annotated[types.CallToolResult, WrittenFile]:
        """Put a file in the sandbox's working directory, replacing any of that name. Binary needs base64."""
        return await runner_of(context).write(path, content, encoding)

    @server.tool(annotations=reads)
    async def read_file(path: str, context: Context[Any, Any], offset: int = 0) -> types.CallToolResult:
        """Get a file from the sandbox. Long text comes in parts: `offset` is the character to start at.

        A large image is scaled down. Any other file of up to 4 MB comes whole, as base64.
        """
        return await runner_of(context).download(path, offset)

    @server.tool(annotations=reads)
    async def list_files(context: Context[Any, Any]) -> Annotated[types.CallToolResult, FileListing]:
        """List the files in the sandbox's working directory, with their sizes."""
        return await runner_of(context).read(file_listing)

    return server
