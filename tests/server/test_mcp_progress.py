"""MCP's structured content and progress, with the official client on each transport."""

import asyncio
import contextlib
import os
import sys

import jsonschema
import pytest
from mcp import Client, StdioServerParameters, types
from mcp_clients import ByHand, connected

from sandbox import Policy, Sandbox
from sandbox.server.mcp import progress
from sandbox.server.mcp.stdio import create_server


@contextlib.asynccontextmanager
async def client_over(transport, server, backend):
    if transport == "stdio":
        arguments = ["-m", "sandbox.agent.cli", "mcp", "--backend", backend]
        opened = Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)))
    else:
        opened = connected(server, transport.removeprefix("/mcp"))
    async with opened as client:
        yield client


@pytest.mark.parametrize("transport", ["stdio", "/mcp", "/mcp/progress"])
async def test_output_comes_while_a_call_runs_and_the_call_can_be_cancelled(transport, server, any_backend):
    heard = asyncio.Queue()

    async def hear(number, total, message):
        heard.put_nowait((number, message))

    async with client_over(transport, server, any_backend) as client, asyncio.timeout(60):
        code = "import time; x = 1; print('one\\x1b[2J', flush=True); time.sleep(25); x = 2"
        call = asyncio.create_task(client.call_tool("python", {"code": code}, progress_callback=hear))
        number, message = await heard.get()
        assert number == 1 and message.startswith("one") and "\x1b" not in message and not call.done()
        call.cancel()
        assert (await client.call_tool("python", {"code": "x"})).structured_content["value"] == "1"

        code = "for n in range(300): print(n, flush=True)"
        result = await client.call_tool("python", {"code": code}, progress_callback=hear)
        pieces = []
        while "299" not in "".join(text for _, text in pieces):
            pieces.append(await heard.get())
        assert "".join(text for _, text in pieces).strip() == result.structured_content["stdout"].strip()
        assert [number for number, _ in pieces] == list(range(1, len(pieces) + 1))


def test_only_a_request_that_wants_progress_and_can_read_it_gets_a_stream(server):
    client = ByHand(server)
    plain = {"name": "python", "arguments": {"code": "print(7)"}}
    asking = plain | {"_meta": {"progressToken": "p"}}
    streamed = client.post("tools/call", asking)
    assert streamed.text.index("notifications/progress") < streamed.text.index("structuredContent")
    assert client.post("tools/call", plain).json()["result"]["structuredContent"]["stdout"] == "7\n"
    client.headers["Accept"] = "application/json"
    assert client.post("tools/call", asking).json()["result"]["structuredContent"]["stdout"] == "7\n"


async def test_results_fit_their_schemas_and_progress_goes_on_after_a_question(
    any_backend, tmp_path, monkeypatch
):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    heard = []

    async def hear(number, total, message):
        heard.append(message)

    async def accept(context, params):
        return types.ElicitResult(action="accept")

    with Sandbox(backend=any_backend, policy=Policy(ask=["touch"])) as box:
        async with Client(create_server(box, tmp_path), elicitation_callback=accept) as client:
            schemas = {tool.name: tool.output_schema for tool in (await client.list_tools()).tools}

            async def call(tool, **arguments):
                result = await client.call_tool(
                    tool, arguments, progress_callback=hear, meta={"progress_token": 1}
                )
                jsonschema.validate(result.structured_content, schemas[tool])
                return result.structured_content

            written = await call("write_file", path="a.txt", content="é")
            assert (written["path"], written["size"]) == ("a.txt", 2) and str(tmp_path) in written["notes"][0]
            assert await call("list_files") == {
                "files": [{"path": "a.txt", "size": 2}],
                "left_out": 0,
                "notes": [],
            }
            made = await call("python", code="open('b', 'w').close(); print('hi'); 6 * 7")
            assert (made["status"], made["stdout"], made["value"], made["files"]) == (
                "ok",
                "hi\n",
                "42",
                ["b"],
            )
            assert str(tmp_path / "b") in made["notes"][0]
            failed = await call(
                "python", code="open(b'\\xff', 'w').close(); raise KeyError('\\udc80' + chr(0xd800))"
            )
            assert failed["status"] == "error" and "KeyError" in failed["error"]
            assert (await call("terminal", command="ls missing"))["exit_code"] == 2
            assert (await call("terminal", command="rm b"))["status"] == "denied"
            heard.clear()
            code = "import subprocess, time; print('before'); subprocess.run(['touch', 'b']); time.sleep(.2); print('after')"
            assert (await call("python", code=code))["status"] == "ok"
            assert "".join(filter(None, heard)).split() == ["before", "after"] and None in heard
