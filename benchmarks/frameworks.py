"""Times Sandcell as another framework's sandbox, beside that framework's own Docker sandbox.

Each is used through the framework's interface. A start lasts until a first command has answered. Then come
100 commands, one after another. The sandboxes take turns in each round, and all containers are of one image.

Inspect's own needs Docker Engine 24.0.6 and Compose 2.21. pydantic-ai's is in pydantic-ai-harness.
"""

import asyncio
import contextlib
import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from measure import ANSWER, Samples, Stopwatch, argument_parser, check, is_answer, table

from sandbox import Policy
from sandbox.backends import NAMES
from sandbox.backends.docker.engine import DEFAULT_IMAGE

COMMANDS = 100
COMMAND = ["sh", "-c", f"echo {ANSWER}"]
WHOLE_SHELL = Policy(allow=["*"])
THEIRS = "its own Docker sandbox"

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


FRAMEWORKS = {"pydantic-ai": pydantic_ai, "inspect": inspect}


async def compare(framework: str, backends: list[str], starts: int, batches: int) -> None:
    """Prints a framework's tables. The first round warms up, and the last `batches` run the commands."""
    starting: Samples = defaultdict(list)
    running: Samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        async with FRAMEWORKS[framework](backends, Path(folder)) as rivals:
            for number in range(starts + 1):
                for name, start in rivals.items():
                    async with contextlib.AsyncExitStack() as stack:
                        with Stopwatch() as watch:
                            run = await stack.enter_async_context(start())
                            outputs = [await run()]
                        if number:
                            starting[name].append(watch.milliseconds)
                        if number > starts - batches:
                            with Stopwatch() as watch:
                                outputs += [await run() for _ in range(COMMANDS)]
                            running[name].append(watch.milliseconds)
                    for output in outputs:
                        check(output, is_answer, name)
    table(f"{framework}: a start", starting, [THEIRS])
    table(f"{framework}: {COMMANDS} commands", running, [THEIRS])


def main() -> None:
    parser = argument_parser(__doc__, parts=FRAMEWORKS, backends=NAMES)
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--batches", type=int, default=1, help=f"how often to run the {COMMANDS} commands")
    arguments = parser.parse_args()
    for framework in arguments.only:
        asyncio.run(compare(framework, arguments.backends, arguments.starts, arguments.batches))


if __name__ == "__main__":
    main()
