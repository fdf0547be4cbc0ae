"""Inspect's `sandbox="sandcell"`: a sandbox for each sample. Inspect finds it by its entry point."""

# ruff: noqa: E402
import contextlib
import errno
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, overload

from pydantic import BaseModel, ConfigDict, Field, field_validator

from sandbox import (
    Completed,
    Limits,
    Policy,
    Sandbox,
    SandboxClosed,
    SandboxOptions,
    ServerUnavailable,
    SessionLost,
    Status,
)
from sandbox.extras import require

require("inspect_ai", extra="inspect")

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .commands import SETTING, in_thread, outcome, run_command, timeout_message

Value = TypeVar("Value")
_TOOLS = r"\.da7be258e003d428-v\d+"  # the folder in /var/tmp that Inspect installs its own tools in
_log = logging.getLogger("sandcell")


def _unlogged(default: object) -> Any:
    return Field(default, exclude=True, repr=False)


class SandcellConfig(BaseModel):
    """The options of `Sandbox`, for `SandboxEnvironmentSpec("sandcell", SandcellConfig(...))`.

    Inspect writes them in its log, but for the last five, which hold secrets or code.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    backend: str = "auto"
    files: Path | tuple[Path, ...] = ()
    project: Path | None = None
    exclude: str | tuple[str, ...] = ()
    mounts: Path | tuple[Path, ...] = ()
    limits: Limits | None = None
    policy: Policy | None = None
    image: str | None = None
    runtime: str | None = None
    imports: str | tuple[str, ...] = ()
    packages: str | tuple[str, ...] = ()
    network: str | tuple[str, ...] | None = None
    audit: Path | None = None
    approve_all: bool = False
    url: str | None = None
    token: str | None = _unlogged(None)
    secrets: Mapping[str, Any] | None = _unlogged(None)
    functions: Any = _unlogged(())
    approve: Any = _unlogged(None)
    launcher: Any = _unlogged(None)

    @field_validator("policy", mode="before")
    @classmethod
    def _checked_policy(cls, given: object) -> object:
        """Has a policy from a log checked, as pydantic would pass its `__init__` by."""
        return Policy(**given) if isinstance(given, dict) else given

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@sandboxenv(name="sandcell")
class SandcellEnvironment(SandboxEnvironment):
    """One sample's sandbox, which is `sandbox`. Its config is a `SandcellConfig`, or a policy file's path."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._has_warned = False

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if isinstance(config, str):
            config = SandcellConfig(policy=Policy.from_file(config))
        if not isinstance(config, SandcellConfig | None):
            raise TypeError(f"Give a SandcellConfig or a policy file's path, not {type(config).__name__}.")
        options = cast(SandboxOptions, dict(config or ()))
        return {"default": cls(await in_thread(lambda: Sandbox(**options), outlasts_cancel=False))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await in_thread(environment.as_type(cls).sandbox.close, outlasts_cancel=False)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandcellConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)  # as for Inspect's Docker sandbox

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Runs the command once, whatever `timeout_retry` says."""
        _require_default(user)
        command: str | list[str] = _with_tools_in_tmp(cmd)
        match cmd:
            case ["bash", "--login", "-c", script]:  # a profile would drop the sandbox's Python from PATH
                command = script
        with self._while_alive():
            done = await run_command(self.sandbox, command, cwd=cwd, env=env, timeout=timeout, stdin=input)
        return self._result(done, cmd[0], timeout)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._with_file(user, lambda: self.sandbox.write_file(file, contents, follow_links=True))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await self._with_file(
            user, lambda: self.sandbox.read_file(file, head=most + 1, follow_links=True)
        )
        if len(data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def _with_file(self, user: str | None, work: Callable[[], Value]) -> Value:
        _require_default(user)
        try:
            with self._while_alive():
                return await in_thread(work)
        except IsADirectoryError as error:  # callers look for the system's own words
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), error.filename) from None

    @contextlib.contextmanager
    def _while_alive(self) -> Iterator[None]:
        """Refuses a sandbox that has ended. The one in its place lacks the sample's files."""

        def check() -> None:
            if self.sandbox.restarts or self.sandbox.closed:
                raise SandboxUnavailableError("The sample's sandbox has ended, and its files are gone.")

        check()
        try:
            yield
        except (SandboxClosed, SessionLost, ServerUnavailable) as error:
            raise SandboxUnavailableError(str(error)) from error
        except OSError:
            check()
            raise
        check()

    def _result(self, done: Completed, program: str, timeout: int | None) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = (each[:most].decode(errors="replace") for each in (done.stdout, done.stderr))
        if done.status is Status.DENIED:
            if not self._has_warned:  # or a low score would be put down to the model
                self._has_warned = True
                _log.warning("A command of this sample was refused. %s", SETTING)
            raise PermissionError(errno.EACCES, f"{done.error} {SETTING}".removesuffix("."))
        if done.status is Status.TIMEOUT:
            raise SandboxTimeoutError(timeout_message(done, timeout), stdout + stderr, reason="command")
        if done.is_cut:
            size = len(done.stdout) + len(done.stderr)
            raise OutputLimitExceededError(f"{min(most, size) >> 20} MiB", stdout + stderr)
        if max(len(done.stdout), len(done.stderr)) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if done.exit_code == 126 and stderr.endswith(f" {program}: Permission denied\n"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), program)
        code, stderr = outcome(done, stderr)
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)


def _with_tools_in_tmp(words: list[str]) -> list[str]:
    """Moves Inspect's folder of tools to /tmp, as a sandbox cannot write in /var/tmp."""
    moved = [re.sub(f"/var(?=/tmp/{_TOOLS})", "", word) for word in words]
    for at, (folder, name) in enumerate(itertools.pairwise(words)):
        if folder == "/var/tmp" and re.fullmatch(_TOOLS, name):  # it also comes as these two words
            moved[at] = "/tmp"
    return moved


def _require_default(user: str | None) -> None:
    if user is not None:
        raise SandboxUserUnsupportedError(f"A Sandcell sandbox has one user, and cannot act as {user!r}.")
