"""Runs another framework's commands in a sandbox, from async code. It imports no framework."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import anyio
import anyio.to_thread

from sandbox import Completed, Policy, Sandbox, State, Status

Value = TypeVar("Value")
SETTING = (
    "The sandbox's policy decides this. Whoever runs it can allow a program with "
    'policy=Policy(also=["NAME"]), or the whole shell with policy=Policy(allow=["*"]).'
)
_KILLED = 137
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")


async def in_thread(work: Callable[[], Value], *, outlasts_cancel: bool = True) -> Value:
    """Awaits blocking work. It gets a thread at once, so that long commands cannot use up a shared few."""
    return await anyio.to_thread.run_sync(
        work, abandon_on_cancel=outlasts_cancel, limiter=anyio.CapacityLimiter(1)
    )


async def run_command(
    box: Sandbox,
    command: str | Sequence[str],
    *,
    cwd: str | None,
    env: Mapping[str, str] | None,
    timeout: float | None,
    stdin: str | bytes | None = None,
) -> Completed:
    """Awaits `box.run`. Cancelling it stops the command."""
    cancel = threading.Event()
    command = _in_allowed_form(box.policy, command)
    run = functools.partial(box.run, command, cwd=cwd, env=env, stdin=stdin, timeout=timeout, cancel=cancel)
    try:
        return await in_thread(run)
    except anyio.get_cancelled_exc_class():
        cancel.set()
        raise


def outcome(done: Completed, stderr: str) -> tuple[int, str]:
    """Returns an exit code and standard error that also tell of a limit that the command met, or a loss."""
    own = done.exit_code if done.status is Status.ERROR else None
    code = 0 if done.ok else own or _KILLED
    said = [done.error, *(done.notes if done.error or done.state is not State.KEPT else ())]
    return code, stderr + "".join(f"[sandcell] {line}\n" for line in said if line)


def timeout_message(done: Completed, asked: float | None) -> str:
    advice = " That is the sandbox's own limit; raise it with limits=Limits(timeout=...)."
    return f"{done.error}{advice if asked is None else ''}"


def _in_allowed_form(policy: Policy, command: str | Sequence[str]) -> str | Sequence[str]:
    """Takes a script out of `bash -c`, or puts it in, if the policy allows only the other form."""

    def allows(shell: str, script: str) -> bool:
        return policy.check_argv([shell, "-c", script]).allowed

    match command:
        case str() if not policy.check(command).script and allows("bash", command):
            return ["bash", "-c", command]
        case [shell, "-c", str(script)] if shell in _SHELLS and not allows(shell, script):
            return script
    return command
