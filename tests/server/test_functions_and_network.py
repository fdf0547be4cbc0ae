"""`sandcell serve --functions --net --secret`: all three act at the server, for every kind of client."""

import asyncio
import json

import httpx2
import pytest
from kernels import Channels, api
from listeners import WebServer
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from plain_http import Http
from serving import Served

from sandbox import Policy, SandboxError, Secret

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
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(scope="module")
def offering(any_backend, web, tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    (folder / "own.py").write_text(SOURCE)
    (folder / "policy.toml").write_text('ask = ["pay"]')
    flags = ["--functions", folder / "own.py", "--policy", folder / "policy.toml", "--audit", folder / "log"]
    host = f"localhost:{web.port}"
    flags += ["--net", host, "--net", "*.wild.test", "--secret", f"API_TOKEN@{host}"]
    with Served("--backend", any_backend, *flags, env={"API_TOKEN": "the-real-value"}) as server:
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


def test_a_snippets_function_takes_the_place_of_the_servers_for_that_call(offering):
    def where():
        return "here"

    with offering.box() as box:
        assert box.python("where()", functions=[where]).value == "'here'"
        assert box.python("where()").value == offering.expected


def test_a_clients_function_takes_the_place_of_the_servers(offering):
    def where():
        return "here"

    with offering.box(functions=[where]) as box:
        assert box.python("where()").value == "'here'" and box.describe_functions().count("where(") == 1


def test_the_clients_person_is_asked_under_either_policy(offering):
    with offering.box(policy=Policy(ask=["where"])) as box:
        assert box.python("pay(1)").status == box.python("where()").status == "denied"
        assert box.python("pay(1)", approve=lambda asked: asked.input.replace("1", "2")).value == "2"


async def through_mcp(server, code):
    """Returns what an MCP client is told of the Python tool, and what a call of it gives."""
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token}"}, timeout=60) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http)) as client,
    ):
        (tool,) = (tool for tool in (await client.list_tools()).tools if tool.name == "python")
        return tool, (await client.call_tool("python", {"code": code})).content[0].text


async def test_an_mcp_client_is_told_of_the_functions(offering):
    told, heard = await through_mcp(offering, "where()")
    assert "where(value=None): Says where it runs." in told.description and heard == offering.expected


def test_a_jupyter_client_calls_the_functions(offering):
    with Channels(offering, api(offering, "POST").json()["id"]) as kernel:
        assert kernel.run("where()").value == offering.expected


def test_a_server_makes_the_connections_and_its_list_is_the_ceiling(offering, web):
    server = offering
    host = f"localhost:{web.port}"
    fetch = (
        f"import os, urllib.request as r; r.urlopen('http://{host}/?key=' + os.environ['API_TOKEN']).read()"
    )
    with server.box(network=[host]) as box:
        assert (
            b"the-real-value" not in eval(box.python(fetch).value)
            and web.requests[-1][0] == "/?key=the-real-value"
        )
        assert "API_TOKEN" in box.describe_network() and "wild" not in box.describe_network()
    with server.box() as box:
        assert box.describe_network() == "There is no network."
        assert f"/net {host}" in box.python(fetch).observation
        with box.fork(network=[host]) as twin:
            assert twin.python(fetch).ok
    with Channels(server, api(server, "POST").json()["id"], "") as kernel:
        assert "placeholder" in kernel.run(fetch).value
    told, heard = asyncio.run(through_mcp(server, fetch))
    assert host in told.description and told.annotations.open_world_hint and "placeholder" in heard
    with Http(server) as plain:
        heard = plain.value("a", fetch)
        assert "placeholder" in heard and "the-real-value" not in heard
        with server.box(name="a") as box:  # it asks for no network, so the session then has none
            assert not box.python(fetch).ok and plain.call("a", fetch).json()["status"] == "error"
    assert [request[0] for request in web.requests[-3:]] == ["/?key=the-real-value"] * 3
    assert "the-real-value" not in server.log()
    with pytest.raises(SandboxError, match=r"not started with `--net wild\.test`"):
        server.box(network=["wild.test"])
    with pytest.raises(ValueError, match="cannot bring secrets"):
        server.box(network=[host], secrets={"A": Secret("value", hosts=host)})
    assert "the-real-value" not in server.log_path.read_text()
