"""Times Sandcell as another framework's sandbox, beside that framework's own Docker sandbox.

Each is used through the framework's interface. A start lasts until a first command has answered. Then come
100 commands, one after another. The sandboxes take turns in each round, and all containers are of one image.
For smolagents the commands are snippets, and its own executor gets that image with Jupyter added.

Inspect's own needs Docker Engine 24.0.6 and Compose 2.21. pydantic-ai's is in pydantic-ai-harness.
"""

import asyncio
import contextlib
import functools
import io
import json
import socket
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from measure import ANSWER, SNIPPET, Samples, Stopwatch, argument_parser, check, is_answer, table

from sandbox import Policy
from sandbox.backends import NAMES
from sandbox.backends.docker.engine import DEFAULT_IMAGE

COMMANDS = 100
PAUSE_SECONDS = 2.5  # after which a local backend's template has ended
COMMAND = ["sh", "-c", f"echo {ANSWER}"]
WHOLE_SHELL = Policy(allow=["*"])
THEIRS = "its own Docker sandbox"
JUPYTER_IMAGE = "sandcell-bench-smolagents"
JUPYTER_DOCKERFILE = f"""\
FROM {DEFAULT_IMAGE}
USER root
RUN pip install jupyter_kernel_gateway jupyter_client ipykernel
"""

Run = Callable[[], Awaitable[str]]  # runs one command, and gives what it printed
Start = Callable[[], contextlib.AbstractAsyncContextManager[Run]]
Rivals = AsyncIterator[dict[str, Start]]


@contextlib.asynccontextmanager
async def pydantic_ai(backends: list[str], folder: Path) -> Rivals:
    from pydantic_ai.workspaces import Workspace
    from pydantic_ai_harness.docker_container import DockerContainer, DockerContainerBackend

    from sandbox.agent.integrations.pydantic_ai import SandcellWorkspace

    @contextlib.asynccontextmanager
    async def start(make, destroy) -> AsyncIterator[Run]:
        workspace = Workspace(make())

        async def run() -> str:
            return (await workspace.run(COMMAND)).stdout

        try:
            yield run
        finally:
            if workspace.ref:
                await destroy(workspace.ref)

    theirs = functools.partial(
        DockerContainerBackend, image=DEFAULT_IMAGE, working_dir="/tmp", allow_internet_access=False
    )
    rivals = {THEIRS: functools.partial(start, theirs, DockerContainer().destroy)}
    for backend in backends:
        ours = SandcellWorkspace(backend=backend, policy=WHOLE_SHELL, store=folder / "store")
        rivals[backend] = functools.partial(start, ours.backend, ours.destroy)
    yield rivals


@contextlib.asynccontextmanager
async def inspect(backends: list[str], folder: Path) -> Rivals:
    from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

    from sandbox.agent.integrations.inspect_ai import SandcellConfig, SandcellEnvironment

    @contextlib.asynccontextmanager
    async def start(kind, config) -> AsyncIterator[Run]:
        environments = await kind.sample_init("benchmark", config, {})

        async def run() -> str:
            return (await environments["default"].exec(COMMAND)).stdout

        try:
            yield run
        finally:
            await kind.sample_cleanup("benchmark", config, environments, False)

    service = {  # as in the file that Inspect writes for a task that has none
        "image": DEFAULT_IMAGE,
        "x-local": True,
        "command": "tail -f /dev/null",
        "init": True,
        "network_mode": "none",
        "stop_grace_period": "1s",
    }
    compose = folder / "compose.yaml"
    compose.write_text(json.dumps({"services": {"default": service}}))
    rivals = {THEIRS: functools.partial(start, DockerSandboxEnvironment, str(compose))}
    for backend in backends:
        config = SandcellConfig(backend=backend, policy=WHOLE_SHELL)
        rivals[backend] = functools.partial(start, SandcellEnvironment, config)
    await DockerSandboxEnvironment.task_init("benchmark", str(compose))
    try:
        yield rivals
    finally:
        await DockerSandboxEnvironment.task_cleanup("benchmark", str(compose), True)


class NoPorts(dict[str, object]):
    """Stays empty. smolagents always adds a port to publish, and on the host's network there is none."""

    def __setitem__(self, key: str, value: object) -> None:
        pass


@contextlib.asynccontextmanager
async def smolagents(backends: list[str], folder: Path) -> Rivals:
    import docker
    from smolagents import AgentLogger, DockerExecutor, FinalAnswerTool, LogLevel

    from sandbox.agent.integrations.smolagents import SandcellExecutor

    @contextlib.asynccontextmanager
    async def start(make) -> AsyncIterator[Run]:
        executor = make()

        async def run() -> str:
            return executor(SNIPPET).logs

        try:
            executor.send_variables({})  # as CodeAgent begins a run
            executor.send_tools({"final_answer": FinalAnswerTool()})
            yield run
        finally:
            executor.cleanup()

    def theirs() -> DockerExecutor:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        settings = ["ip=127.0.0.1", f"port={port}", "port_retries=0"]
        command = ["jupyter", "kernelgateway", *(f"--KernelGatewayApp.{each}" for each in settings)]
        return DockerExecutor(
            [],
            AgentLogger(LogLevel.OFF),
            port=port,
            image_name=JUPYTER_IMAGE,
            build_new_image=False,
            container_run_kwargs={
                "network_mode": "host",
                "ports": NoPorts(),
                "command": command,
                "init": True,
            },
        )

    with contextlib.closing(docker.from_env()) as client:
        recipe = io.BytesIO(JUPYTER_DOCKERFILE.encode())
        client.images.build(fileobj=recipe, tag=JUPYTER_IMAGE, network_mode="host", rm=True)
    rivals = {THEIRS: functools.partial(start, theirs)}
    for backend in backends:
        rivals[backend] = functools.partial(start, functools.partial(SandcellExecutor, backend=backend))
    yield rivals


FRAMEWORKS = {"pydantic-ai": pydantic_ai, "inspect": inspect, "smolagents": smolagents}


async def use(name: str, start: Start, commands: int) -> tuple[float, float]:
    """Returns the milliseconds of a start, and of that many further commands."""
    async with contextlib.AsyncExitStack() as stack:
        with Stopwatch() as starting:
            run = await stack.enter_async_context(start())
            outputs = [await run()]
        with Stopwatch() as running:
            outputs += [await run() for _ in range(commands)]
    for output in outputs:
        check(output, is_answer, name)
    return starting.milliseconds, running.milliseconds


async def compare(framework: str, backends: list[str], rounds: int) -> None:
    """Prints a framework's tables. Only the last round runs the commands, which take long in its own."""
    alone: Samples = defaultdict(list)
    following: Samples = defaultdict(list)
    running: Samples = {}
    with tempfile.TemporaryDirectory() as folder:
        async with FRAMEWORKS[framework](backends, Path(folder)) as rivals:
            for name, start in rivals.items():  # to import all that it needs
                await use(name, start, 0)
            for is_last in [False] * (rounds - 1) + [True]:
                await asyncio.sleep(PAUSE_SECONDS)
                for name, start in reversed(rivals.items()):
                    alone[name].append((await use(name, start, 0))[0])
                    started, ran = await use(name, start, COMMANDS if is_last else 0)
                    following[name].append(started)
                    running[name] = [ran]
    table(f"{framework}: a start, after a pause", alone, [THEIRS])
    table(f"{framework}: a start, straight after another sandbox", following, [THEIRS])
    table(f"{framework}: {COMMANDS} commands", running, [THEIRS])


def main() -> None:
    parser = argument_parser(__doc__, parts=FRAMEWORKS, backends=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for framework in arguments.only:
        asyncio.run(compare(framework, arguments.backends, arguments.rounds))


if __name__ == "__main__":
    main()
