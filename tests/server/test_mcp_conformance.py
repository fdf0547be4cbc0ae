"""The protocol's own conformance suite. SANDCELL_TEST_MCP_CONFORMANCE is the command that runs it."""

import asyncio
import contextlib
import json
import os
import shlex

from support import missing

COMMAND = os.environ.get("SANDCELL_TEST_MCP_CONFORMANCE")
# The others need tools, prompts and resources of the suite's own, or logging and completion, which are not offered.
APPLY = [
    "server-initialize",
    "ping",
    "tools-list",
    "resources-list",
    "prompts-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]


async def with_token(server):
    """The suite has no way to send one, so this relay adds it to each request, and changes nothing else."""

    async def pipe(reader, writer, header):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data.replace(b" HTTP/1.1\r\n", b" HTTP/1.1\r\n" + header, 1))

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", server.port)
        header = f"Authorization: Bearer {server.token}\r\n".encode()
        await asyncio.gather(pipe(reader, their_writer, header), pipe(their_reader, writer, b""))

    return await asyncio.start_server(relay, "127.0.0.1", 0)


async def test_the_scenarios_that_apply_pass(server, tmp_path):
    if not COMMAND:
        missing("SANDCELL_TEST_MCP_CONFORMANCE is not set; see .ci/run")
    async with await with_token(server) as relay:
        url = f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}/mcp"
        suite = await asyncio.create_subprocess_exec(
            *shlex.split(COMMAND), "server", "--url", url, "-o", tmp_path
        )
        await suite.wait()
    for scenario in APPLY:
        (report,) = tmp_path.glob(f"server-{scenario}-2*/checks.json")
        assert {check["status"] for check in json.loads(report.read_text())} == {"SUCCESS"}, (
            report.read_text()
        )
