import asyncio
import gc
import subprocess
import sys

import pytest
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
    conformance,
)
from support import kill_supervisor, need

from sandbox import Limits, Policy, Sandbox, SandboxBusy, StateDamaged, Store
from sandbox.agent.integrations import pydantic_ai as integration
from sandbox.agent.integrations.pydantic_ai import SandcellWorkspace, SandcellWorkspaceBackend
from sandbox.backends import NAMES

WHOLE = Policy(allow=["*"])


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=[*NAMES, "remote"])
def place(request, tmp_path_factory):
    """The options that say where a workspace runs and is kept."""
    if request.param == "remote":
        server = request.getfixturevalue("server")
        return {"url": server.url, "token": server.token}
    return {"backend": need(request.param), "store": tmp_path_factory.mktemp("store")}


@pytest.fixture
def make():
    made = []

    def make(ref=None, **options):
        made.append(SandcellWorkspaceBackend(ref, **options))
        return made[-1]

    yield make
    for each in made:
        if each._box:
            each._box.close(save=False)


class TestTheirSuite(conformance.WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, place):
        backend = SandcellWorkspaceBackend(policy=WHOLE, **place)
        yield backend
        if backend._box:
            backend._box.delete()

    @pytest.fixture
    def fresh_backend(self, make, place):
        return lambda: make(policy=WHOLE, **place)

    @pytest.fixture
    def attach_backend(self, place):
        return lambda ref: SandcellWorkspaceBackend(ref, policy=WHOLE, **place)

    @pytest.fixture
    def destroy_environment(self):
        return SandcellWorkspaceBackend.destroy


def agent_with(workspace):
    """Its model runs the prompt as a command, and answers with what that printed."""

    def model(messages, info):
        last = messages[-1].parts[-1]
        if last.part_kind == "tool-return":
            return ModelResponse(parts=[TextPart(last.content)])
        return ModelResponse(parts=[ToolCallPart("shell", {"command": last.content})])

    agent = Agent(FunctionModel(model), capabilities=[workspace])

    @agent.tool
    async def shell(ctx: RunContext, command: str) -> str:
        done = await ctx.workspace.run(command, shell=True)
        return f"{done.exit_code} {done.stdout}{done.stderr}"

    return agent


async def test_an_agent_keeps_a_workspace_for_each_conversation(any_backend):
    workspace = SandcellWorkspace(backend=any_backend, policy=Policy(writes=True))
    agent = agent_with(workspace)
    first = await agent.run("echo kept > note")
    assert (await agent.run("cat note", message_history=first.all_messages())).output == "0 kept\n"
    assert (await agent.run("cat note", workspace=first.workspace.ref)).output == "0 kept\n"
    other = await agent.run("cat note")
    assert other.output.startswith("1 cat: note: No such file")
    for run in (first, other):
        await workspace.destroy(run.workspace.ref)
    await workspace.destroy(first.workspace.ref)
    with pytest.raises(WorkspaceUnavailableError):
        await agent.run("cat note", message_history=first.all_messages())


FIRST_PROCESS = """
import asyncio, sys
from sandbox.agent.integrations.pydantic_ai import SandcellWorkspace

async def main():
    written, empty = (SandcellWorkspace(**eval(sys.argv[1])).backend() for _ in range(2))
    await written.write_bytes("note", b"from before")
    await empty.working_dir()
    print(written.ref.id, empty.ref.id)

asyncio.run(main())
assert not [name for name in sys.modules if name.startswith(("langchain", "langgraph"))]
"""


@pytest.mark.parametrize("at_server", [False, True], ids=["here", "remote"])
async def test_a_reference_outlasts_its_process_which_imports_no_langchain(
    request, any_backend, make, at_server
):
    server = at_server and request.getfixturevalue("server")
    options = {"url": server.url, "token": server.token} if server else {"backend": any_backend}
    first = subprocess.run(
        [sys.executable, "-c", FIRST_PROCESS, repr(options)], capture_output=True, text=True
    )
    assert first.returncode == 0, first.stderr
    assert not server or server.token not in first.stdout
    written, empty = (
        make(WorkspaceRef(provider="sandcell", id=id), **options) for id in first.stdout.split()
    )
    assert await written.read_bytes("note") == b"from before"
    assert await empty.list_dir(".") == []


async def test_the_policy_is_not_widened_and_a_refusal_names_the_setting(any_backend, make):
    backend = make(backend=any_backend)
    assert (await backend.run(["sh", "-c", "echo a | wc -l"])).stdout == "1\n"
    for command, env in (["touch", "x"], None), (["sh", "-c", "touch x"], None), (["ls"], {"PATH": "."}):
        done = await backend.run(command, env=env)
        assert done.exit_code == 126 and 'Policy(allow=["*"])' in done.stderr
    assert not await backend.exists("x")
    with_bash = make(backend=any_backend, policy=Policy(also=["bash"]))
    assert (await with_bash.run("f() { echo f; }; f", shell=True)).stdout == "f\n"


async def test_a_reference_brings_none_of_its_makers_rights(any_backend, make):
    wide = make(backend=any_backend, policy=WHOLE)
    await wide.run(["touch", "x"])
    narrow = make(wide.ref, backend=any_backend)
    with pytest.raises(SandboxBusy, match="other options"):
        await narrow.run(["rm", "x"])
    await wide.close()
    assert (await narrow.run(["rm", "x"])).exit_code == 126 and await narrow.exists("x")


def test_a_reference_opens_no_other_named_session():
    with pytest.raises(ValueError, match="not a reference to a Sandcell workspace"):
        SandcellWorkspaceBackend(WorkspaceRef(provider="sandcell", id="alice"))
    with pytest.raises(TypeError, match="polcy"):
        SandcellWorkspace(polcy=WHOLE)


async def test_a_workspace_is_closed_once_it_has_no_backend_and_no_job(any_backend, tmp_path):
    workspace = SandcellWorkspace(backend=any_backend, policy=WHOLE, store=Store(tmp_path / "store"))
    backend = workspace.backend()
    box = await backend.sandbox()
    integration._sessions.sweep()
    await backend.run("echo a > note; sleep 60 &", shell=True)
    ref = backend.ref
    del backend
    gc.collect()
    integration._sessions.sweep()
    box.jobs()[0].kill()
    integration._sessions.sweep()
    assert box.closed
    assert await workspace.backend(ref).read_bytes("note") == b"a\n"
    await workspace.destroy(ref)


async def test_limits_and_losses_are_told(any_backend, make):
    backend = make(backend=any_backend, policy=WHOLE, limits=Limits(timeout=0.3, disk_mb=2))
    with pytest.raises(WorkspaceTimeoutError, match=r"Limits\(timeout=") as stopped:
        await backend.run("echo begun; sleep 20", shell=True)
    assert stopped.value.stdout == "begun\n"
    with pytest.raises(WorkspaceOutputLimitError):
        await backend.run(["head", "-c", "40M", "/dev/zero"], timeout=30)
    full = await backend.run("head -c 9M /dev/zero > big; true", shell=True, timeout=30)
    assert full.exit_code and "disk limit" in full.stderr
    box = await backend.sandbox()
    job = asyncio.create_task(backend.run("touch begun; sleep 20", shell=True, timeout=30))
    while not await backend.exists("begun"):
        await asyncio.sleep(0.01)
    kill_supervisor(box)
    with pytest.raises(WorkspaceError, match="not run again"):
        await job


@pytest.mark.parametrize("first", ["run", "read_bytes", "list_dir"])
async def test_a_workspace_that_is_deleted_elsewhere_stays_gone(server, make, first):
    place = {"url": server.url, "token": server.token}
    backend = make(**place)
    await backend.write_bytes("note", b"")
    Sandbox(name=backend.ref.id, **place).delete()
    uses = {"run": ["ls"], "read_bytes": "note", "list_dir": "."}
    for use in first, *uses:
        with pytest.raises(WorkspaceUnavailableError):
            await getattr(backend, use)(uses[use])
    with pytest.raises(WorkspaceUnavailableError):
        await make(backend.ref, **place).working_dir()


async def test_a_damaged_workspace_can_be_destroyed(any_backend, make, tmp_path):
    place = {"backend": any_backend, "store": tmp_path / "store"}
    backend = make(**place)
    await backend.write_bytes("note", b"kept")
    await backend.close()
    for block in tmp_path.glob("store/blocks/*"):
        block.write_bytes(b"damaged")
    with pytest.raises(StateDamaged):
        await make(backend.ref, **place).working_dir()
    await backend.destroy()
    with pytest.raises(WorkspaceUnavailableError):
        await make(backend.ref, **place).working_dir()
    assert not list(tmp_path.glob("store/conversations/*"))
