"""Runs several tries at a question within one run of the graph.

A try's steps are the graph's messages as usual, but its answer is held back. The same call of the model node
then rewinds the sandbox and asks for the next try's first reply, or brings back the winner, and replaces the
steps with those. So the graph's state, and every stream, only ever has the winner's answer.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, cast

from langchain.agents.middleware import ExtendedModelResponse, ModelResponse
from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, RemoveMessage
from langgraph.config import get_config
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from ..models.errors import ModelError
from ..prompting.messages import with_metadata
from ..protocol import steps
from ..sessions import runs
from ..sessions.background import in_background
from ..sessions.control import TurnControl
from ..sessions.middleware import Request, Response, SandboxMiddleware, ToolResult
from ..sessions.ordering import TOOL_NAMES, must_wait
from ..sessions.session import AgentSession
from .contest import Contest, EndedTry, is_an_answer
from .progress import Progress, TriesOutcome, TriesState

Update = ExtendedModelResponse[Any]
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")


class TriesMiddleware(SandboxMiddleware):
    """A `SandboxMiddleware` that gives each question up to `tries` tries. It needs a `SamplingMiddleware`."""

    state_schema = TriesState

    def __init__(self, tries: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._most = tries
        self._contests: dict[runs.GraphRun, tuple[Contest, Request]] = {}  # each with its first request

    @property
    def name(self) -> str:
        return SandboxMiddleware.__name__  # checkpoints name the nodes, and must resume with any `tries`

    def wrap_model_call(  # type: ignore[override]
        self, request: Request, handler: Callable[[Request], Response]
    ) -> Update:
        ask = partial(super().wrap_model_call, handler=handler)
        with self._session(request.state) as session:
            try:
                return steps.run(self._steps(request, session), ask)
            except BaseException:
                if contest := self._contest():
                    contest.return_to_shown()
                raise

    async def awrap_model_call(  # type: ignore[override]
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Update:
        ask = partial(super().awrap_model_call, handler=handler)
        async with self._asession(request.state) as session:
            try:
                return await steps.arun(self._steps(request, session), ask)
            except BaseException:
                if contest := self._contest():
                    await asyncio.wrap_future(in_background(contest.return_to_shown))
                raise

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        try:
            return super().wrap_tool_call(request, handler)
        finally:
            self._note_call(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        try:
            return await super().awrap_tool_call(request, handler)
        finally:
            self._note_call(request)

    def _contest(self) -> Contest | None:
        found = self._contests.get(runs.current_graph())
        return found[0] if found else None

    def _note_call(self, request: ToolCallRequest) -> None:
        if not (contest := self._contest()):
            return
        control = TurnControl.of(get_config())
        if request.tool_call["name"] not in TOOL_NAMES or (control and control.has_asked):
            contest.stopped = contest.stopped or "irreversible"
        elif not must_wait(request.tool_call, request.state["messages"]):  # or it has not run yet
            contest.branches.note_step()

    def _steps(self, request: Request, session: AgentSession) -> steps.Steps[Update]:
        state = cast(TriesState, request.state)
        run = runs.current_graph()
        progress = state.get("sandbox_try")
        if not progress or progress["run"] != state["sandbox_run"]:
            progress = Progress(run=state["sandbox_run"], number=1, may_lose=False, usage={})
            if run.watched:  # or nothing would free its bookmarks
                contest = Contest(session, self._most, request.messages)
                self._contests[run] = contest, request
                run.clean_ups += [partial(self._contests.pop, run, None), contest.close]
                yield contest.begin
        if run not in self._contests:
            return (yield from _alone(request, progress.copy()))
        return (yield from self._competing(request, progress.copy(), *self._contests[run]))

    def _competing(
        self, request: Request, progress: Progress, contest: Contest, first: Request
    ) -> steps.Steps[Update]:
        shown = request.messages
        contest.show(shown)
        chosen: EndedTry | None
        while True:
            progress["number"] = contest.number
            progress["may_lose"] = contest.may_lose()
            try:
                response = yield from _ask(request, progress)
            except ModelError:
                if not (chosen := (yield contest.give_up_try)):
                    raise
                break
            messages = [*request.messages, *cast(list[AnyMessage], response.result)]
            if not _ends_the_try(response):
                # A call may change nothing, and a change made during the reply must not pass for its own.
                progress["may_lose"] = contest.may_lose()
                contest.show(messages)
                return _update(_replacing(shown, messages), None, progress)
            if chosen := (yield partial(contest.end_try, messages, response.structured_response)):
                break
            request = first.override(runtime=request.runtime)  # type: ignore[call-arg]
            news = {"type": "sandbox_try", "number": contest.number, "most": self._most}
            request.runtime.stream_writer(news)
        assert contest.stopped
        outcome = TriesOutcome(
            ran=contest.number,
            agreed=contest.agreeing_with(chosen),
            chosen=chosen.number,
            stopped=contest.stopped,
            usage=progress["usage"],
        )
        del self._contests[runs.current_graph()]
        contest.show(chosen.messages)
        yield contest.close
        *before, answer = chosen.messages
        progress["number"] = chosen.number
        changes = _replacing(shown, [*before, with_metadata(answer, tries=outcome)])
        return _update(changes, chosen.structured_response, progress)


def _alone(request: Request, progress: Progress) -> steps.Steps[Update]:
    """Goes on with a try whose rivals are gone, as its run was paused or its answer was sent back."""
    progress["may_lose"] = False
    response = yield from _ask(request, progress)
    if _ends_the_try(response):
        answer = cast(AnyMessage, response.result[-1])
        number = progress["number"]
        agreed = int(is_an_answer(answer))
        outcome = TriesOutcome(
            ran=number, agreed=agreed, chosen=number, stopped="paused", usage=progress["usage"]
        )
        response.result[-1] = with_metadata(answer, tries=outcome)
    return _update(response.result, response.structured_response, progress)


def _ask(request: Request, progress: Progress) -> steps.Steps[Response]:
    """Asks for a try's next reply, and adds its tokens to `progress`."""
    state = cast(TriesState, {**request.state, "sandbox_try": progress})
    response: Response = yield request.override(state=state)
    for message in response.result:
        if used := getattr(message, "usage_metadata", None):
            progress["usage"] = {key: progress["usage"].get(key, 0) + used[key] for key in _TOKENS}
    return response


def _ends_the_try(response: Response) -> bool:
    last = response.result[-1] if response.result else None
    return isinstance(last, AIMessage) and not last.tool_calls


def _replacing(old: Sequence[AnyMessage], new: Sequence[AnyMessage]) -> list[BaseMessage]:
    """Returns the update that turns the graph's messages into others."""
    same = len(list(itertools.takewhile(lambda pair: pair[0] is pair[1], zip(old, new, strict=False))))
    gone = [message.id for message in old[same:]]
    if not all(gone) or any(message.id in gone for message in new[same:]):  # it would stay in its old place
        return [RemoveMessage(REMOVE_ALL_MESSAGES), *new]
    return [*(RemoveMessage(str(each)) for each in gone), *new[same:]]


def _update(changes: list[BaseMessage], structured_response: object, progress: Progress) -> Update:
    response = ModelResponse(changes, structured_response)
    return ExtendedModelResponse(response, Command(update={"sandbox_try": progress}))
