"""Reads and makes the marks by which a conversation says which state its sandbox should be in.

Each reply and each step's result carries a mark. The graph's own state has one too, as other middleware may
remove messages.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from langchain_core.messages import AnyMessage
from langgraph.config import get_config

from ..prompting.messages import StateMark, notes_of

MARK_KEY = "sandbox_state"


class GraphMark(TypedDict):
    state: str
    after: str | None  # the state of the latest marked message at the time


def graph_path() -> str:
    """Returns the running agent's path in an outer graph, if any. It is the same in every run."""
    *outer, _ = get_config().get("configurable", {}).get("checkpoint_ns", "").split("|")
    return "/".join(part.partition(":")[0] for part in outer)


def mark_for(state: str) -> StateMark:
    return StateMark(state=state, graph=graph_path())


def latest_state(messages: Sequence[AnyMessage], is_known: Callable[[str], bool]) -> str | None:
    """Returns the state that the latest marked message names.

    The marks of another agent that shares the messages count only if it shares the sandbox too.
    """
    here = graph_path()
    return next((m["state"] for m in _marks(messages) if m["graph"] == here or is_known(m["state"])), None)


def expected_state(state: Mapping[str, Any], is_known: Callable[[str], bool]) -> str | None:
    latest = latest_state(state["messages"], is_known)
    kept: GraphMark | None = state.get(MARK_KEY)
    return kept["state"] if kept and latest in (None, kept["after"]) else latest


def states_in(messages: Sequence[AnyMessage]) -> set[str]:
    return {mark["state"] for mark in _marks(messages)}


def latest_sandbox(messages: Sequence[AnyMessage]) -> str | None:
    """Returns the id of the sandbox that ran the latest step."""
    return next(filter(None, map(_sandbox_of, reversed(messages))), None)


def _marks(messages: Sequence[AnyMessage]) -> Iterator[StateMark]:
    for message in reversed(messages):
        if mark := notes_of(message).get("mark"):
            yield mark
        elif sandbox := _sandbox_of(message):  # a step whose state was never kept
            yield StateMark(state=sandbox, graph="")


def _sandbox_of(message: AnyMessage) -> str | None:
    artifact = getattr(message, "artifact", None)
    return artifact.get("sandbox_id") if isinstance(artifact, dict) else None
