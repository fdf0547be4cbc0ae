"""MCP over HTTP on a real server, with the official client and by hand."""

import asyncio
from pathlib import Path

import httpx2
import pytest
from mcp import Client, types
from mcp_clients import ByHand, connected, headers, said
from serving import Served
from support import eventually

from sandbox import Policy, Sandbox
from sandbox.server.mcp.stdio import create_server


@pytest.fixture(scope="module")
def tight(any_backend, tmp_path_factory):
    (policy := tmp_path_factory.mktemp("mcp") / "policy.toml").write_text('ask = ["touch"]')
    flags = [
        "--policy",
        policy,
        "--store",
        policy.parent / "store",
        "--token-sessions",
        2,
        "--waiting-calls",
        2,
    ]
    constants = {"mcp.http._LEAVING_SECONDS": 0.5}
    with Served("--backend", any_backend, "--idle-seconds", 60, *flags, constants=constants) as server:
        yield server


async def test_the_tools_are_those_of_the_standard_streams(tight, any_backend):
    with Sandbox(any_backend, policy=Policy(ask=["touch"])) as box:
        async with connected(tight) as client, Client(create_server(box), mode="legacy") as local:
            assert (await client.list_tools()).tools == (await local.list_tools()).tools
            await client.call_tool("write_file", {"path": "a.txt", "content": "x" * (5 << 20)})
            assert (await client.call_tool("terminal", {"command": "wc -c < a.txt"})).content[0].text == str(
                5 << 20
            )
            picture = await client.call_tool(
                "python", {"code": "import PIL.Image; PIL.Image.new('L', (1, 1))"}
            )
            assert picture.content[1].mime_type == "image/png"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_each_client_has_its_own_sandbox(server, mode):
    async with connected(server, mode=mode) as one, connected(server, mode=mode) as two:
        await said(one, "x = open('a', 'w').write('1')")
        assert await said(two, "import os; 'x' in globals(), os.listdir()") == "(False, [])"
        assert await said(one, "x") == "1"


async def test_a_named_sandbox_lasts_across_clients_and_revisions_of_one_token(server):
    async with connected(server, "/notes") as client:
        assert client.protocol_version == "2026-07-28"
        await said(client, "x = 1")
    async with connected(server, "/notes", mode="legacy") as client:
        assert await said(client, "x += 1; x") == "2"
    for path, token, value in ("notes", "ann", "2"), ("other", "ann", "0"), ("notes", "bob", "0"):
        async with connected(server, f"/{path}", server.tokens[token]) as client:
            assert await said(client, "globals().get('x', 0)") == value


@pytest.mark.parametrize("version", [None, "2025-03-26", "2025-11-25", "2026-07-28"])
async def test_a_named_sandbox_is_deleted_only_on_purpose_and_then_for_good(server, version):
    def delete(token="ann", **more):
        given = headers(server.tokens[token]) | ({"MCP-Protocol-Version": version} if version else {}) | more
        return httpx2.delete(f"{server.url}/mcp/doomed", headers=given, verify=False, timeout=60)

    async with connected(server, "/doomed") as client:
        await said(client, "x = open('a', 'w').write('1')")
        with ByHand(server) as closing:
            refused = delete(**{"Mcp-Session-Id": closing.headers["Mcp-Session-Id"]})
        assert refused.status_code == 405 and "no Mcp-Session-Id" in refused.text
        assert delete("bob").status_code == 404 and await said(client, "x") == "1"
        assert [delete().status_code for _ in range(2)] == [200, 404]
        assert await said(client, "import os; 'x' in globals(), os.listdir()") == "(False, [])"
    assert delete().status_code == 200


async def test_a_deleted_name_leaves_the_store_and_so_does_a_closed_clients_session(tight):
    conversations = Path(tight.flags[tight.flags.index("--store") + 1], "conversations")
    before, sleepers = set(conversations.iterdir()), tight.sessions("asleep")
    async with connected(tight, "/kept", mode="legacy") as client:
        await said(client, "x = 1")
    (folder,) = set(conversations.iterdir()) - before
    assert eventually(lambda: tight.sessions("asleep") == sleepers) and folder.exists()
    assert httpx2.delete(f"{tight.url}/mcp/kept", headers=headers(tight.token), verify=False).is_success
    assert not folder.exists()


def test_a_session_belongs_to_its_token_and_ends_when_deleted(server):
    with ByHand(server) as client:
        client.said("x = 1")
        bob = headers(server.tokens["bob"])
        for method in "POST", "GET", "DELETE":
            theirs, none = (
                client.request(method, bob | more, json={}) for more in ({}, {"Mcp-Session-Id": "none"})
            )
            assert (theirs.status_code, theirs.text) == (404, none.text)
        assert client.said("x") == "1"
    assert client.call("x").status_code == 404


def test_bad_requests_are_told_why(server):
    with ByHand(server) as client:
        assert (
            client.request("POST", {"Content-Type": "application/json"}, content="{").json()["error"]["code"]
            == types.PARSE_ERROR
        )
        assert (
            "name has 1 to 64"
            in httpx2.post(f"{server.url}/mcp/a%00", headers=client.headers, verify=False).text
        )
        assert "/mcp/NAME" in client.call("1", more_headers={"MCP-Protocol-Version": "2026-07-28"}).text
        session = client.headers.pop("Mcp-Session-Id")
        assert "Begin with an initialize" in client.call("1").text
        assert "initialize needs" in client.post("initialize", {}).text
        client.headers["Mcp-Session-Id"] = session
        assert client.said("1") == "1"


def test_a_dropped_call_is_not_run_again_and_the_session_is_there(server):
    with ByHand(server) as client:
        client.said("runs = 0")
        code = "runs += 1; import time; time.sleep(1)"
        with pytest.raises(httpx2.ReadTimeout):
            client.call(code, id="once", timeout=0.3)
        for _ in "while it runs", "after it":
            assert "not run again" in client.call(code, id="once").text
            assert client.said("runs") == "1"
        assert [client.call("1", id="answered").status_code for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("path", ["", "/cancelled"])
async def test_a_cancelled_call_stops_and_files_are_read_meanwhile(server, path):
    async with connected(server, path) as client, asyncio.timeout(40):
        step = asyncio.create_task(said(client, "x = 1; open('a', 'w').close(); import time; time.sleep(50)"))
        while "'a'" not in (await client.call_tool("list_files")).content[0].text:
            await asyncio.sleep(0.02)
        step.cancel()
        assert await said(client, "x") == "1"


@pytest.mark.parametrize("named", [False, True])
async def test_the_person_is_asked(tight, named):
    answers = ["decline", "accept"]

    async def person(context, request):
        return types.ElicitResult(action=answers.pop(0))

    async with connected(
        tight, "/asking" * named, tight.tokens["bob"], elicitation_callback=person
    ) as client:
        for name in "ab":
            await client.call_tool("terminal", {"command": f"touch {name}"})
        assert await said(client, "import os; os.listdir()") == "['b']"


async def test_the_caps_hold(tight):
    async with connected(tight) as one, connected(tight) as two, connected(tight) as three:
        assert [await said(client, "1") for client in (one, two)] == ["1", "1"]
        assert "--token-sessions" in await said(three, "1")
        calls = [asyncio.create_task(said(one, "import time; time.sleep(25)")) for _ in range(3)]
        assert "--waiting-calls" in await next(asyncio.as_completed(calls))
        for call in calls:
            call.cancel()
    async with connected(tight) as client:
        assert await said(client, "1") == "1"


def test_a_vanished_clients_sandbox_sleeps_and_is_there_when_it_comes_back(tight):
    def awake():
        metrics = httpx2.get(f"{tight.url}/metrics", headers=headers(tight.token), verify=False).text
        return any(
            'front="mcp"' in line and '"awake"' in line and '"ann"' in line for line in metrics.splitlines()
        )

    with ByHand(tight) as client:
        client.said("x = 1")
        with httpx2.stream("GET", f"{tight.url}/mcp", headers=client.headers, verify=False) as stream:
            assert stream.status_code == 200 and awake()
        assert eventually(lambda: not awake(), 30)
        assert client.said("x") == "1"


async def test_a_session_outlasts_the_server(tight):
    with ByHand(tight) as client:
        client.said("x = 1; lost = (n for n in [1])")
        with httpx2.stream("GET", f"{tight.url}/mcp", headers=client.headers, verify=False):
            assert tight.stop() == 0
        tight.start()
        value, note = client.said("x").split("\n")
        assert value == "1" and "without these variables: lost" in note
    assert tight.log().count("\n") == tight.log().count("serving"), tight.log()
