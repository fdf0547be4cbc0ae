"""Clients of the server's MCP front: the official one, and one by hand."""

import contextlib

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


def headers(token):
    return {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}


@contextlib.asynccontextmanager
async def connected(server, path="", token=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers(token or server.token), timeout=60, verify=False) as http,
        Client(streamable_http_client(f"{server.url}/mcp{path}", http_client=http), **options) as client,
    ):
        yield client


async def said(client, code):
    return (await client.call_tool("python", {"code": code})).content[0].text


class ByHand:
    def __init__(self, server):
        self.server, self.headers, self.count = server, headers(server.token), 0
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "a", "version": "1"},
        }
        self.headers["Mcp-Session-Id"] = self.post("initialize", hello).headers["Mcp-Session-Id"]

    def request(self, method, more_headers=None, **options):
        all_headers = self.headers | (more_headers or {})
        return httpx2.request(
            method, f"{self.server.url}/mcp", headers=all_headers, verify=False, **{"timeout": 60} | options
        )

    def post(self, method, params, id=None, **options):
        self.count += 1
        return self.request(
            "POST",
            json={"jsonrpc": "2.0", "id": id or self.count, "method": method, "params": params},
            **options,
        )

    def call(self, code, **options):
        return self.post("tools/call", {"name": "python", "arguments": {"code": code}}, **options)

    def said(self, code):
        return self.call(code).json()["result"]["content"][0]["text"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.request("DELETE")
