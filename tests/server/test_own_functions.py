"""`sandcell serve --functions`: the functions run at the server, for every kind of client."""

import json

import httpx2
import pytest
from kernels import Channels, api
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from serving import Served

from sandbox import Policy

SOURCE = '''
import os
from decimal import Decimal

def where(value=None):
    """Says where it runs."""
    return os.getpid(), Decimal("1.10"), value

def pay(amount: int):
    return amount
'''


@pytest.fixture(scope="module")
def offering(any_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    (folder / "own.py").write_text(SOURCE)
    (folder / "policy.toml").write_text('ask = ["pay"]')
    flags = ["--functions", folder / "own.py", "--policy", folder / "policy.toml", "--audit", folder / "log"]
    with Served("--backend", any_backend, *flags) as server:
        server.log_path, server.expected = folder / "log", f"({server.process.pid}, Decimal('1.10'), None)"
        yield server


def test_a_client_calls_the_servers_functions_beside_its_own(offering):
    def echo(value):
        return value

    with offering.box(functions=[echo]) as box:
        assert box.python("echo(where())").value == offering.expected
        assert box.python("len(where(bytes(3_000_000))[2])").value == "3000000"
        assert "where(value=None): Says where it runs." in box.describe_functions()
    lines = [json.loads(line) for line in offering.log_path.read_text().splitlines()]
    assert ("where()", "ann", "ok") in [(line["tool"], line["token_name"], line["status"]) for line in lines]


def test_a_clients_function_takes_the_place_of_the_servers(offering):
    def where():
        return "here"

    with offering.box(functions=[where]) as box:
        assert box.python("where()").value == "'here'" and box.describe_functions().count("where(") == 1


def test_the_clients_person_is_asked_under_either_policy(offering):
    with offering.box(policy=Policy(ask=["where"])) as box:
        assert box.python("pay(1)").status == box.python("where()").status == "denied"
        assert box.python("pay(1)", approve=lambda asked: asked.input.replace("1", "2")).value == "2"


async def test_an_mcp_client_is_told_of_them(offering):
    headers = {"Authorization": f"Bearer {offering.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60) as http,
        Client(streamable_http_client(f"{offering.url}/mcp", http_client=http)) as client,
    ):
        described = {tool.name: tool.description for tool in (await client.list_tools()).tools}
        assert "where(value=None): Says where it runs." in described["python"]
        assert (await client.call_tool("python", {"code": "where()"})).content[0].text == offering.expected


def test_a_jupyter_client_calls_them(offering):
    with Channels(offering, api(offering, "POST").json()["id"]) as kernel:
        assert kernel.run("where()").value == offering.expected
