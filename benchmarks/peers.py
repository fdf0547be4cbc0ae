"""Each peer as a context manager that yields `run(code) -> text`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docker
from jupyter_client.manager import start_new_kernel
from langchain.agents.middleware import HostExecutionPolicy
from langchain.agents.middleware.shell_tool import ShellSession
from llm_sandbox import SandboxSession
from pydantic_monty import Monty

from sandbox import Pool, Sandbox
from sandbox.backends.docker.engine import DEFAULT_IMAGE

Run = Callable[[str], str]
BARE = [sys.executable, "-I", "-S", "-c"]


@contextlib.contextmanager
def sandcell(backend: str, **options: Any) -> Iterator[Run]:
    with Sandbox(backend, **options) as box:
        yield lambda code: box.python(code).observation


@contextlib.contextmanager
def from_pool(pool: Pool) -> Iterator[Run]:
    with pool.take() as box:
        yield lambda code: box.python(code).observation


@contextlib.contextmanager
def jupyter() -> Iterator[Run]:
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)

    def run(code: str) -> str:
        seen: list[dict[str, Any]] = []
        client.execute_interactive(code, output_hook=seen.append, timeout=60)
        return "".join(message["content"].get("text", "") for message in seen)

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def docker_exec() -> Iterator[Run]:
    container = docker.from_env().containers.create(DEFAULT_IMAGE, ["sleep", "3600"], network_mode="none")
    try:
        container.start()
        yield lambda code: container.exec_run(["python3", "-c", code]).output.decode()
    finally:
        container.remove(force=True)


@contextlib.contextmanager
def docker_run() -> Iterator[Run]:
    """Timed to the first output, as ours is; removing the container comes after."""
    command = ["docker", "run", "--rm", "--pull=never", "--network=none", DEFAULT_IMAGE, "python3", "-uc"]
    with contextlib.ExitStack() as stack:

        def run(code: str) -> str:
            process = stack.enter_context(
                subprocess.Popen([*command, code], stdout=subprocess.PIPE, text=True)
            )
            return process.stdout.readline() if process.stdout else ""

        yield run


@contextlib.contextmanager
def shell_tool() -> Iterator[Run]:
    """The session behind ShellToolMiddleware, with no boundary. Its way to run Python is `python -c`."""
    with tempfile.TemporaryDirectory() as folder:
        session = ShellSession(Path(folder), HostExecutionPolicy(), ("/bin/bash",), {"PATH": os.defpath})
        session.start()
        try:
            yield lambda code: session.execute(f"{sys.executable} -c '{code}'", timeout=30).output
        finally:
            session.stop(5)


@contextlib.contextmanager
def llm_sandbox() -> Iterator[Run]:
    with SandboxSession(backend="bubblewrap", lang="python", skip_environment_setup=True) as session:
        yield lambda code: session.run(code).stdout


@contextlib.contextmanager
def monty() -> Iterator[Run]:
    with Monty() as pool, pool.checkout() as session:

        def run(code: str) -> str:
            printed: list[str] = []
            session.feed_run(code, print_callback=lambda stream, text: printed.append(text))
            return "".join(printed)

        yield run


@contextlib.contextmanager
def cpython() -> Iterator[Run]:
    """A new interpreter for each call."""
    yield lambda code: subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


@contextlib.contextmanager
def bare_cpython() -> Iterator[Run]:
    """The quickest that a new interpreter can be."""
    yield lambda code: subprocess.run([*BARE, code], capture_output=True, text=True).stdout


@contextlib.contextmanager
def sandlock() -> Iterator[Run]:
    """The same, under Landlock and seccomp."""
    from sandlock import Sandbox as Locked

    readable = ["/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix]
    yield lambda code: Locked(fs_readable=readable).run([*BARE, code], timeout=30).stdout.decode()
