"""SandboxFusion's route, by which trainers such as verl run one program on one input."""

import asyncio
import base64
import contextlib
import posixpath
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from ...errors import SandboxError
from ...judging.cases import Case
from ...judging.judge import Language
from ...judging.verdicts import CaseStatus, CaseVerdict
from ..guard import RUN_CODE_PATH
from ..refusals import RequestRefused
from . import errors
from .client import Client
from .models import Error, Reply, Seconds
from .programs import Program
from .streaming import ClosingStream
from .transfers import check_path

_SILENT_SECONDS = 3  # verl gives up after 10 s of silence, and twice the program's time
_TRY_LATER = (429, 503)
_RETRIED = 504  # the only status after which verl tries again
_KILLED = -9
_MAX_FILES = 1000


class RunCodeRequest(BaseModel):
    """SandboxFusion's request. Its other fields, such as `compile_timeout`, are ignored."""

    model_config = ConfigDict(strict=True)

    code: str
    language: Language
    stdin: str | None = None
    run_timeout: Seconds = Field(
        10, description="Of processor time and sleep; at most the server's --timeout."
    )
    memory_limit_MB: Annotated[int, Field(le=0)] | Annotated[int, Field(ge=32)] | None = Field(
        -1, description="At most the server's --memory-mb, which 0 or less stands for."
    )
    files: dict[str, str | None] = Field({}, max_length=_MAX_FILES, description="By path, as base64.")
    fetch_files: list[str] = Field([], max_length=_MAX_FILES, description="The paths to read afterwards.")


class RunResult(BaseModel):
    status: Literal["Finished", "TimeLimitExceeded"]
    return_code: int | None = Field(description="Null after a timeout, and -9 if another limit stopped it.")
    stdout: str
    stderr: str
    execution_time: float


class RunCodeReply(BaseModel):
    status: Literal["Success", "Failed", "SandboxError"] = Field(
        description="Failed is the program's doing. SandboxError says nothing of the program."
    )
    message: str = Field(description="Why it is no success.")
    compile_result: None = None
    run_result: RunResult | None = None
    executor_pod_name: None = None
    files: dict[str, str] = Field(
        default={}, description="Those of `fetch_files` that were there, as base64."
    )


router = APIRouter(tags=["trainers"])


@router.post(RUN_CODE_PATH, response_model=RunCodeReply)
async def run_code(client: Client, body: RunCodeRequest) -> Response:
    """Runs a program in a sandbox of its own. The token may also be in the address, as `?token=`.

    A reply that takes long begins with spaces. Where another route would give 429 or 503, this gives 504.
    """
    program = _program_of(body, size=len(await client.request.body()))
    running = asyncio.create_task(_run(client, body, program))
    with contextlib.ExitStack() as stack:
        stack.callback(running.cancel)
        async with client.if_it_leaves(running.cancel):
            await asyncio.wait([running], timeout=_SILENT_SECONDS)
        if not running.done():
            headers = {"X-Accel-Buffering": "no"}
            return ClosingStream(_padded(running), stack.pop_all().close, headers, "application/json")
    if running.cancelled():  # nobody is there to read this
        raise RequestRefused("The connection closed, so the program was stopped.")
    if isinstance(outcome := running.result(), RunCodeReply):
        return Reply.of(outcome).response()
    return outcome._replace(status=_RETRIED if outcome.status in _TRY_LATER else outcome.status).response()


async def _padded(running: "asyncio.Task[RunCodeReply | Reply]") -> AsyncIterator[bytes]:
    """Yields spaces, which JSON may start with, until the reply is ready. A client then waits for it."""
    while not running.done():
        yield b" "
        await asyncio.wait([running], timeout=_SILENT_SECONDS)
    if isinstance(outcome := running.result(), Reply):  # the status has gone out
        outcome = RunCodeReply(status="SandboxError", message=Error.model_validate_json(outcome.body).message)
    yield Reply.of(outcome).body


async def _run(client: Client, body: RunCodeRequest, program: Program) -> RunCodeReply | Reply:
    """Returns the program's verdict, or else an error."""
    try:
        verdict = await client.programs.run(client.owner, program)
    except (SandboxError, OSError) as error:
        return errors.reply_to(error)
    message = verdict.reason or ""
    if verdict.status is CaseStatus.CRASHED:
        return RunCodeReply(status="SandboxError", message=message)
    if verdict.status is CaseStatus.DENIED and (body.language == "bash" or verdict.exit_code is None):
        if body.language == "bash":
            message += " A server that runs with `--shell all` takes any script."
        return RunCodeReply(status="SandboxError", message=message)
    limits = client.manager.limits
    if verdict.status is CaseStatus.TIMEOUT and body.run_timeout > limits.timeout:
        message += " That is the server's --timeout, which is below run_timeout."
    if verdict.status is CaseStatus.OUT_OF_MEMORY and (body.memory_limit_MB or 0) > limits.memory_mb:
        message += " The server's --memory-mb is below memory_limit_MB."
    fetched = {name: verdict.files.get(_plain(name)) for name in body.fetch_files}
    return RunCodeReply(
        status="Success" if verdict.passed else "Failed",
        message=message,
        run_result=_result_of(verdict),
        files={name: base64.b64encode(data).decode() for name, data in fetched.items() if data is not None},
    )


def _result_of(verdict: CaseVerdict) -> RunResult:
    is_timeout = verdict.status is CaseStatus.TIMEOUT
    return RunResult(
        status="TimeLimitExceeded" if is_timeout else "Finished",
        return_code=None if is_timeout else 0 if verdict.passed else verdict.exit_code or _KILLED,
        stdout=verdict.stdout,
        stderr=verdict.stderr,
        execution_time=verdict.duration,
    )


def _program_of(body: RunCodeRequest, size: int) -> Program:
    """Raises RequestRefused."""
    files = {_plain(path): _decoded(path, text) for path, text in body.files.items() if text is not None}
    fetch = [_plain(path) for path in dict.fromkeys(body.fetch_files)]
    try:
        case = Case(body.stdin or "", files=files, fetch=fetch)
    except UnicodeError:
        raise RequestRefused("stdin has a lone surrogate, which no encoding can hold.") from None
    except ValueError as error:
        raise RequestRefused(str(error)) from None
    memory_mb = body.memory_limit_MB if body.memory_limit_MB and body.memory_limit_MB > 0 else None
    return Program(body.code, body.language, case, body.run_timeout, memory_mb, size)


def _plain(path: str) -> str:
    """Returns a path without the likes of `./`. Raises RequestRefused if it leads out of the workspace."""
    check_path(path := posixpath.normpath(path))
    return path


def _decoded(path: str, text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise RequestRefused(f"The content of {path[:200]!r} is not base64.") from None
