"""The server has no use for a model, so it must not load what talks to one."""

import httpx
from kernels import Channels, api
from serving import Served


def test_a_server_that_has_run_calls_has_loaded_no_langchain(any_backend):
    # With this variable, Python logs each module that it imports.
    with Served("--backend", any_backend, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        with server.box() as box:
            assert box.python("6 * 7").value == "42"
        with Channels(server, api(server, "POST").json()["id"]) as kernel:
            assert kernel.run("6 * 7").value == "42"
        assert run_over_mcp(server, "6 * 7") == "42"
        lines = server.log().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    assert {"sandbox.server.manager", "uvicorn.server"} <= imported
    assert [name for name in imported if name.startswith(("langchain", "langgraph", "langsmith"))] == []


def run_over_mcp(server, code):
    headers = {"Authorization": f"Bearer {server.token}", "Accept": "application/json, text/event-stream"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    with httpx.Client(headers=headers, timeout=60, verify=False) as http:

        def post(number, method, params):
            message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            return http.post(f"{server.url}/mcp", json=message)

        http.headers["Mcp-Session-Id"] = post(1, "initialize", hello).headers["Mcp-Session-Id"]
        reply = post(2, "tools/call", {"name": "python", "arguments": {"code": code}})
    return reply.json()["result"]["content"][0]["text"]
