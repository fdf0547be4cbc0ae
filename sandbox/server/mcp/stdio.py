"""Serves the MCP tools on standard input and output, with one sandbox."""

import contextlib
from pathlib import Path
from typing import Unpack

from mcp.server import MCPServer

from ...box import Sandbox
from ...options import SandboxOptions
from .output import OutputFolder
from .runner import ToolRunner
from .tools import SandboxDescription, server_with_tools


def serve(output: str | Path | None = None, **options: Unpack[SandboxOptions]) -> None:
    """Serves until the client closes the stream. Raises SandboxError if no sandbox can be started."""
    with Sandbox(**options) as box:
        create_server(box, output).run("stdio")


def create_server(box: Sandbox, output: str | Path | None = None) -> MCPServer:
    """Makes an MCP server for a sandbox. The files that each call makes are saved in `output`, if given."""
    folder = None if output is None else OutputFolder(box, output)
    runner = ToolRunner(lambda: contextlib.nullcontext(box), folder)
    return server_with_tools(SandboxDescription.of(box), lambda context: runner)
