"""`sandcell mcp` as a real process, with the official client."""

import asyncio
import base64
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types

from sandbox import Limits, Policy, Sandbox
from sandbox.server.mcp.stdio import create_server

MAIN = "import sys; from sandbox.agent.cli import main; sys.exit(main())"


async def test_the_documented_server_runs_code_and_returns_figures(any_backend, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text(encoding="utf-8")
    *arguments, _ = json.loads(re.search("```json\n(.*?)```", page, re.DOTALL)[1])["mcpServers"]["sandcell"][
        "args"
    ]
    (tmp_path / "sales.csv").write_text("1\n2\n")
    arguments += [str(tmp_path / "sales.csv"), "--backend", any_backend]
    server = StdioServerParameters(
        command=sys.executable, args=["-c", MAIN, *arguments], env=dict(os.environ)
    )
    async with Client(server) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) == {"python", "terminal", "write_file", "read_file", "list_files"}
        assert "Allowed programs: ls" in tools["terminal"].description

        await client.call_tool("python", {"code": "import os; os.write(1, b'{not json}\\n'); x = [1, 3]"})
        plot = await client.call_tool("python", {"code": "import matplotlib.pyplot as plt; plt.plot(x)"})
        assert not plot.is_error and base64.b64decode(plot.content[1].data).startswith(b"\x89PNG")
        assert (await client.call_tool("terminal", {"command": "wc -l < sales.csv"})).content[0].text == "2"
        refusal = await client.call_tool("terminal", {"command": "rm sales.csv"})
        assert refusal.is_error and "`rm`" in refusal.content[0].text


async def test_files_go_in_and_come_out_exactly(any_box):
    async with Client(create_server(any_box)) as client:
        encoded = base64.b64encode(bytes(range(256))).decode()
        await client.call_tool("write_file", {"path": "a/b.bin", "content": encoded, "encoding": "base64"})
        await client.call_tool("write_file", {"path": "销量.json", "content": '{"a": 1}\r\n'})
        assert (await client.call_tool("read_file", {"path": "a/b.bin"})).content[0].resource.blob == encoded
        assert (await client.call_tool("read_file", {"path": "销量.json"})).content[0].text == '{"a": 1}\r\n'
        assert "'a/b.bin' (256 bytes)" in (await client.call_tool("list_files")).content[0].text


async def test_a_failed_transfer_names_its_cause(any_box, tmp_path):
    any_box.write_file("large", bytes(5 << 20))
    (canary := tmp_path / "canary").write_text("host")
    async with Client(create_server(any_box)) as client:
        for tool, arguments, cause in [
            ("read_file", {"path": "absent"}, "No such file"),
            ("read_file", {"path": "large"}, "4 MB"),
            ("read_file", {"path": str(canary)}, "No such file|Outside"),
            ("write_file", {"path": "../a", "content": ""}, "Outside"),
            ("write_file", {"path": "a", "content": "?", "encoding": "base64"}, "not base64"),
        ]:
            reply = await client.call_tool(tool, arguments)
            assert reply.is_error and re.search(cause, reply.content[0].text)


async def test_a_cancelled_call_stops_and_keeps_the_session(any_box):
    async with Client(create_server(any_box)) as client:
        await client.call_tool("python", {"code": "import time; x = 1"})
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(client.call_tool("python", {"code": "time.sleep(20); x = 2"}), 0.5)
        assert (await client.call_tool("python", {"code": "x"})).content[0].text == "1"


@pytest.mark.parametrize(
    ("extra", "module"), [("mcp", "server.mcp.tools"), ("deepagents", "agent.integrations.deepagents")]
)
def test_a_missing_extra_gives_the_install_command(extra, module):
    code = f"import sys; sys.modules[{extra!r}] = None; import sandbox.{module}"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"pip install '.[{extra}]'" in ended.stderr


async def test_long_text_comes_in_parts_within_the_output_limit(backend):
    text = "".join(f"{n} 北京\n" for n in range(300))
    with Sandbox(backend, limits=Limits(output_chars=500)) as box:
        box.python("for n in range(200): open(f'file-{n}', 'w').close()")
        box.write_file("a.txt", text)
        box.write_file("large.txt", "字" * (2 << 20))
        async with Client(create_server(box)) as client:
            read, offset = "", 0
            for _ in range(20):
                part, *more = (
                    await client.call_tool("read_file", {"path": "a.txt", "offset": offset})
                ).content
                assert sum(len(block.text) for block in (part, *more)) <= 500
                read += part.text
                if not more:
                    break
                offset = int(re.search(r"offset=(\d+)", more[0].text)[1])
            assert read == text
            end = await client.call_tool("read_file", {"path": "large.txt", "offset": (2 << 20) - 2})
            assert [block.text for block in end.content] == ["字字"]
            listing = (await client.call_tool("list_files")).content[0].text
            assert len(listing) <= 500 and "more" in listing


async def test_files_can_be_read_while_a_step_runs(box):
    async with Client(create_server(box)) as client:
        code = "import time\nwith open('progress', 'w') as file: file.write('half')\ntime.sleep(25)"
        step = asyncio.create_task(client.call_tool("python", {"code": code}))
        async with asyncio.timeout(20):
            while "(4 bytes)" not in (await client.call_tool("list_files")).content[0].text:
                await asyncio.sleep(0.02)
            assert (await client.call_tool("read_file", {"path": "progress"})).content[0].text == "half"
        assert not step.done()
        step.cancel()


async def test_what_is_made_is_saved_and_linked(any_box, tmp_path):
    (tmp_path / "a b.csv").write_text("the user's own")
    async with Client(create_server(any_box, tmp_path)) as client:
        reply = await client.call_tool(
            "python", {"code": "with open('a b.csv', 'w') as file: file.write('1')"}
        )
        (link,) = (block for block in reply.content if block.type == "resource_link")
        (saved,) = (path for path in tmp_path.iterdir() if path.as_uri() == str(link.uri))
        assert saved.read_text() == "1" and (tmp_path / "a b.csv").read_text() == "the user's own"
        assert str(saved) in reply.content[1].text
        assert len((await client.call_tool("python", {"code": "1"})).content) == 1
        await client.call_tool("write_file", {"path": "notes/r.md", "content": "# R"})
        assert (tmp_path / "notes/r.md").read_text() == "# R"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_person_is_asked_where_the_client_can(any_backend, mode):
    answers, asked = ["decline", "accept", "accept", "cancel"], []

    async def person(context, request):
        asked.append(request.message)
        return types.ElicitResult(action=answers.pop(0))

    with Sandbox(any_backend, policy=Policy(ask=["touch"])) as box:
        async with Client(create_server(box), mode=mode) as client:
            assert (
                "nobody can be asked"
                in (await client.call_tool("terminal", {"command": "touch a"})).content[0].text
            )
        async with Client(create_server(box), mode=mode, elicitation_callback=person) as client:
            assert "declined" in (await client.call_tool("terminal", {"command": "touch a"})).content[0].text
            assert not (await client.call_tool("terminal", {"command": "touch b"})).is_error
            code = (
                "import os; runs = globals().get('runs', 0) + 1; os.system('touch c'); os.system('touch d')"
            )
            assert (await client.call_tool("python", {"code": code})).is_error
            assert (await client.call_tool("python", {"code": "runs"})).content[0].text == "1"
        assert list(box.list_files()) == ["b", "c"]
    assert [message.rpartition("\n")[2] for message in asked] == [f"touch {name}" for name in "abcd"]


async def test_a_question_that_the_client_drops_is_a_no(any_backend):
    async def person(context, request):
        raise AssertionError("never asked")

    with Sandbox(any_backend, policy=Policy(ask=["touch"])) as box:
        async with Client(create_server(box), elicitation_callback=person) as client, asyncio.timeout(20):
            question = await client.session.call_tool(
                "terminal", {"command": "touch a"}, allow_input_required=True
            )
            assert question.input_requests
            assert (await client.call_tool("terminal", {"command": "echo next"})).content[0].text == "next"
        assert not box.list_files()
