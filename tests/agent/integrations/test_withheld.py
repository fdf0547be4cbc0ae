"""Wherever a model learns of files, it learns of those that were withheld, and never what they hold."""

from pathlib import Path

import pytest
from mcp import Client
from scripted import ScriptedModel, call

from sandbox import Sandbox
from sandbox.agent import PythonREPLTool, PythonTool, SandcellBackend, ShellTool, create_sandbox_agent
from sandbox.server.mcp.stdio import create_server


def project():
    Path("app").mkdir()
    Path("app/.env").write_text("KEY=canary")
    Path("app/main.py").touch()
    return "app"


@pytest.fixture
def shared(any_backend):
    with Sandbox(any_backend, files=project()) as box:
        yield box


@pytest.mark.parametrize("how", ["files", "mounts"])
def test_the_briefing_names_them_once(backend, how):
    model = ScriptedModel([call("terminal", command="cat app/.env"), "ok"])
    create_sandbox_agent(model, backend=backend, **{how: project()}).invoke({"messages": "What is missing?"})
    assert 'not missing or deleted): "app/.env"' in model.seen[0][1].text
    told = "".join(message.text for message in model.seen[1])
    assert told.count("Withheld") == 1 and "canary" not in told


def test_a_tool_names_them_at_first_and_whenever_they_come_up(shared):
    for tool, plain, asking in [
        (ShellTool(sandbox=shared), "ls", "cat app/.env"),
        (PythonREPLTool(sandbox=shared), "1", "open('app/.' + 'env')"),
        (PythonTool(sandbox=shared), "import os; len(os.environ)", "import os; os.path.exists('app/.env')"),
    ]:
        assert ["Withheld" in tool.run(given) for given in (plain, plain, asking)] == [True, False, True]


async def test_an_mcp_client_is_told(shared):
    async with Client(create_server(shared)) as client:
        assert "app/.env" in client.instructions
        assert "app/.env" in (await client.call_tool("list_files")).content[0].text
        assert "app/.env" in (await client.call_tool("terminal", {"command": "ls"})).content[0].text
        reply = await client.call_tool("read_file", {"path": "./app/.env"})
        assert reply.is_error and "withheld" in reply.content[0].text


def test_a_deep_agent_is_told(shared):
    files, path = SandcellBackend(shared), f"{shared.workspace}/app/.env"
    assert path in [entry["path"] for entry in files.ls(f"{shared.workspace}/app").entries]
    assert [entry["path"] for entry in files.glob("**/.env").matches] == [path]
    assert "withheld" in files.read(path).error and "withheld" not in files.read(f"{path}2").error
    assert files.grep("canary").matches == [] and "app/.env" in files.execute("ls").output
