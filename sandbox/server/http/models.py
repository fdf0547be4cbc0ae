"""The bodies of requests and replies. The routes and /openapi.json are both made from these."""

import dataclasses
import json
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, create_model
from starlette.responses import Response

from ... import result
from ...wire.messages import JobEnding, Stream
from ..names import PATTERN

NAME_PATTERN = f"^{PATTERN}$"
Seconds = Annotated[float, Field(gt=0, le=1e6)]
Notes = Annotated[list[str], Field(description="What a restart has lost. The next Result says it too.")]
Next = Annotated[str | None, Field(description="The `after` of the next page, or null on the last.")]


class Reply(NamedTuple):
    """A finished answer, which can be kept and sent again."""

    status: int
    body: bytes = b""

    @classmethod
    def of(cls, model: BaseModel, status: int = 200) -> Self:
        # pydantic's own JSON refuses lone surrogates, which a sandbox's texts may hold.
        return cls(status, json.dumps(model.model_dump(), default=datetime.isoformat).encode())

    def response(self) -> Response:
        return Response(self.body, self.status, media_type="application/json" if self.body else None)


NO_CONTENT = Reply(204)


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class CallOptions(RequestBody):
    stdin: str | None = Field(None, description="What the call reads from its standard input.")
    timeout: Seconds | None = Field(None, description="Seconds of real time, at most the server's --timeout.")
    cpu_seconds: Seconds | None = Field(None, description="A limit of processor time, beside that.")


class PythonCall(CallOptions):
    code: str


class ShellCall(CallOptions):
    command: str


_RESULT_FIELDS: dict[str, Any] = {each.name: (each.type, ...) for each in dataclasses.fields(result.Result)}
Result = create_model("Result", __doc__=result.Result.__doc__, **_RESULT_FIELDS)


class OutputEvent(BaseModel):
    """A piece of a call's live output."""

    stream: Stream
    text: str


class Error(BaseModel):
    reason: str = Field(description="A code for programs, which keeps its meaning in later releases.")
    message: str = Field(description="The cause and any remedy, for people.")


class Session(BaseModel):
    name: str
    state: Literal["awake", "asleep"] = Field(description="One that is asleep wakes when it is used.")
    is_running: bool = Field(description="Whether a call is running in it.")
    last_used: datetime
    expires: datetime = Field(description="When it is deleted, if it is not used before.")


class SessionPage(BaseModel):
    sessions: list[Session]
    next: Next


class File(BaseModel):
    path: str = Field(description="Relative to the workspace.")
    size: int


class FilePage(BaseModel):
    files: list[File]
    next: Next
    notes: Notes


class Checkpoint(BaseModel):
    id: str


class RewindTarget(RequestBody):
    checkpoint: str = Field(description="A checkpoint's id.")


class Fork(RequestBody):
    name: str = Field(pattern=NAME_PATTERN, description="The new session's, which must be free.")


class JobStart(RequestBody):
    command: str


class JobInput(RequestBody):
    text: str = ""
    close: bool = Field(False, description="Whether the input ends after this text.")


class JobState(BaseModel):
    id: str = Field(description="Its name in these routes, which no later job has.")
    number: int = Field(description="Its name in the terminal. Numbers start again when the session wakes.")
    command: str = Field(description="The start of its text.")
    exit_code: int | None = Field(description="Null while it runs, and 137 if it did not end by itself.")
    ending: JobEnding | None = Field(description="Why it has ended, or null while it runs.")


class JobList(BaseModel):
    jobs: list[JobState]


class JobOutput(JobState):
    output: str = Field(description="What it has printed since the last read.")
