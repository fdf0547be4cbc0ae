"""The plain data of tries: what the graph's state keeps of them, and what the answer says of them."""

from typing import Annotated, Literal, NotRequired, TypedDict

from langchain.agents.middleware.types import PrivateStateAttr

from ..sessions.middleware import SandboxState

MAX_TRIES = 20  # each may hold one of a sandbox's 32 marks
Stop = Literal[
    "settled",
    "limit",
    "unanswered",
    "irreversible",
    "paused",
    "busy",
    "changed",
    "no_checkpoint",
    "model_error",
]


class Progress(TypedDict):
    """How far a question has come. It outlasts a pause or a kill, which the earlier tries do not."""

    run: str  # the `sandbox_run` that it is about
    number: int  # of the try whose steps are in the messages
    may_lose: bool
    usage: dict[str, int]  # the tokens of all its tries' replies


class TriesState(SandboxState):
    sandbox_try: NotRequired[Annotated[Progress, PrivateStateAttr]]


class TriesOutcome(TypedDict):
    """An answer's `response_metadata["tries"]`."""

    ran: int
    agreed: int  # the tries that gave this answer, itself included; 0 if it is no answer
    chosen: int  # the number of the try that goes on, from 1
    stopped: Stop
    usage: dict[str, int]
