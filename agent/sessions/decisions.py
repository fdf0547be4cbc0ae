"""Makes a person's decision hold.

On resume, HumanInTheLoopMiddleware asks its `when` again. If that now says no, the decision is skipped and
the call runs as the model wrote it. `with_binding_decisions` prevents that, for an agent whose middleware we
are given. In any other agent the two checks below notice it, and nothing runs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, HumanInTheLoopMiddleware
from langchain.agents.middleware.types import PrivateStateAttr, ToolCallRequest
from langchain.tools import ToolRuntime
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from .ordering import latest_step
from .runs import began_at_tools, resumed_with

Middleware = AgentMiddleware[Any, Any, Any]
SKIPPED = "[sandcell] The user rejected or changed a call of this reply, so nothing ran. Ask how to go on."
_ANSWERED = ("reject", "respond")  # by the person, in place of the tool
_KINDS = ("approve", "edit", *_ANSWERED)


def with_binding_decisions(middleware: Sequence[Middleware]) -> Iterator[Middleware]:
    """Yields the same middleware, with each `when` held to what it said before the pause."""
    for each in middleware:
        yield each
        if isinstance(each, HumanInTheLoopMiddleware):
            # In place, as a copy would miss what its owner changes later. Other agents are not affected.
            for tool, rule in list(each.interrupt_on.items()):
                if (when := rule.get("when")) and not isinstance(when, _RememberedWhen):
                    each.interrupt_on[tool] = {**rule, "when": _RememberedWhen(when, each)}
            if each.interrupt_mode == "batched" and any(
                rule.get("when") for rule in each.interrupt_on.values()
            ):
                yield _WhenRecorder(each)


def batch_was_skipped(state: Mapping[str, Any]) -> bool:
    """Says whether the run was resumed with decisions on the latest reply that had no effect."""
    if began_at_tools():  # then they are for a subagent's reply
        return False
    kinds = [kind for answer in _answers() for kind in _kinds(answer.get("decisions"))]
    _, results = latest_step(state["messages"])
    edits = state.get("hitl_edited_tool_calls") or {}
    return sum(map(kinds.count, _ANSWERED)) > len(results) or kinds.count("edit") > len(edits)


def own_decision_was_skipped() -> bool:
    """Says whether a decision other than yes on the call that is about to run is unread."""
    if not set(_kinds(_answers())) - {"approve"}:
        return False
    try:
        return _kinds([interrupt(None)]) != ["approve"]
    except GraphInterrupt:  # there is none
        return False


def _answers() -> list[dict[str, Any]]:
    """Lists the answers that the run was resumed with: one, or one for each interrupt's id."""
    resume = resumed_with()
    return [a for a in (resume, *resume.values()) if isinstance(a, dict)] if isinstance(resume, dict) else []


def _kinds(decisions: object) -> list[str]:
    listed = decisions if isinstance(decisions, list | tuple) else []
    return [each["type"] for each in listed if isinstance(each, dict) and each.get("type") in _KINDS]


@dataclass
class _RememberedWhen:
    """A `when` that gives the same answer after a pause as before it."""

    when: Callable[[ToolCallRequest], bool]
    review: HumanInTheLoopMiddleware[Any, Any, Any]

    def __call__(self, request: ToolCallRequest) -> bool:
        if self.review.interrupt_mode == "per_call":  # only calls that were asked about start again on resume
            return bool(_kinds(_answers())) or self.when(request)
        said = request.state.get("sandbox_reviews", {}).get(self.review.name, {}).get(request.tool_call["id"])
        return self.when(request) if said is None else bool(said)


class _Reviews(AgentState[Any]):
    # For each reviewing middleware: whether it asks about each call of the latest reply.
    sandbox_reviews: NotRequired[Annotated[dict[str, dict[str, bool]], PrivateStateAttr]]


class _WhenRecorder(AgentMiddleware[_Reviews, Any, Any]):
    """Asks `when` in the step before the review, so that its answers are in the checkpoint."""

    state_schema = _Reviews

    def __init__(self, review: HumanInTheLoopMiddleware[Any, Any, Any]) -> None:
        self._review = review

    @property
    def name(self) -> str:
        return f"{self._review.name}Recorder"

    def after_model(self, state: _Reviews, runtime: Runtime[Any]) -> dict[str, Any]:
        said = {}
        for call in latest_step(state["messages"])[0]:
            rule = self._review.interrupt_on.get(call["name"])
            if rule and isinstance(held := rule.get("when"), _RememberedWhen):
                tool_runtime: ToolRuntime[Any, Any] = ToolRuntime(
                    state=state,
                    context=runtime.context,
                    config=get_config(),
                    stream_writer=runtime.stream_writer,
                    tool_call_id=call["id"],
                    store=runtime.store,
                    execution_info=runtime.execution_info,
                    server_info=runtime.server_info,
                )
                said[call["id"]] = bool(held.when(ToolCallRequest(call, None, state, tool_runtime)))
        return {"sandbox_reviews": {**state.get("sandbox_reviews", {}), self._review.name: said}}

    async def aafter_model(self, state: _Reviews, runtime: Runtime[Any]) -> dict[str, Any]:
        return self.after_model(state, runtime)
