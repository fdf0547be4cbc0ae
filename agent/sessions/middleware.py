"""SandboxMiddleware: gives any `create_agent` the two tools, and each conversation a sandbox of its own."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any, NotRequired, TypeGuard, Unpack, cast
from weakref import WeakKeyDictionary

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import PrivateStateAttr, ToolCallRequest
from langchain_core.messages import SystemMessage, ToolMessage
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.types import Command

from sandbox import Pool, Sandbox, SandboxOptions, Store
from sandbox.host.sharing import HostPath

from ..prompting.messages import noted, result_for, suffixed
from ..prompting.views import BriefedMessages
from ..protocol import steps
from ..protocol.corrections import vetted
from ..protocol.recovery import recovered
from . import decisions, factories, marks, notices, ordering, runs
from .background import in_background
from .control import TurnControl
from .lease import Lease
from .registry import FactoryRegistry, SessionKey, SessionRegistry
from .rerouting import rerouted
from .session import AgentSession
from .storage import SharedStorage, Storage
from .tools import conversation_tools

ToolResult = ToolMessage | Command[Any]
Request = ModelRequest[Any]
Response = ModelResponse[Any]
IDLE_SECONDS = 1800


class SandboxState(AgentState[Any]):
    sandbox_run: NotRequired[Annotated[str, PrivateStateAttr]]
    sandbox_state: NotRequired[Annotated[marks.GraphMark, PrivateStateAttr]]


class SandboxMiddleware(AgentMiddleware[SandboxState, Any, Any]):
    """Gives an agent the `python` and `terminal` tools, and each `thread_id` a sandbox of its own.

    A run with no `thread_id` gets a sandbox for that run alone.

    Args:
        sandbox: one that the caller owns and closes, used for every conversation.
        pool: where new sandboxes come from.
        store: a folder or a `Store` that keeps the conversations' states. By default, a temporary one.
        idle_timeout: seconds without use after which a conversation sleeps in the store; None for never.
        show_figures: whether the model is shown figures. By default, if its profile says that it can see.
        options: the arguments of `Sandbox`.
    """

    state_schema = SandboxState
    # Whether it retries when a provider refuses the history. `create_sandbox_agent` does that further in.
    recovers = True
    reroutes = True  # the same, for making a snippet of Python that is sent to the terminal

    def __init__(
        self,
        *,
        sandbox: Sandbox | None = None,
        pool: Pool | None = None,
        store: Store | HostPath | None = None,
        idle_timeout: float | None = IDLE_SECONDS,
        show_figures: bool | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        if idle_timeout is not None and not idle_timeout > 0:
            raise ValueError(f"idle_timeout must be positive or None, and is {idle_timeout!r}.")
        if sandbox is not None and store is not None:
            raise ValueError(
                "Give only one of sandbox= and store=: a sandbox of yours is never saved or rewound."
            )
        lease = Lease(sandbox, pool, **options)
        arguments = {"pool": pool, "store": store, "idle_timeout": idle_timeout, **lease.options}
        if not lease.borrowed and (origin := factories.origin_of(arguments)):
            storage = SharedStorage(origin.kind) if store is None else Storage(store)
            self._sessions = FactoryRegistry.of(origin, lease, idle_timeout, storage)
        else:
            self._sessions = SessionRegistry(lease, idle_timeout, Storage(store))
        self._show_figures = show_figures
        self._briefed_last: WeakKeyDictionary[AgentSession, BriefedMessages] = WeakKeyDictionary()
        self.tools = conversation_tools()

    def sandbox_for(self, thread_id: object) -> Sandbox:
        """Returns the conversation's sandbox, started or woken if need be, to move files in or out."""
        with self._sessions.hold(key := SessionKey(str(thread_id))) as session:
            if not session.lease.box:
                self._sessions.take_over(key, session)
            return session.sandbox()

    def close(self, thread_id: object = None) -> None:
        """Closes one conversation's sandbox, or all. With `store=` their state stays; without, it goes.

        Raises:
            StoreFull, SandboxError: one could not be saved, and is still open. `delete` gives it up.
        """
        self._sessions.end(None if thread_id is None else str(thread_id))

    def delete(self, thread_id: object) -> None:
        """Closes the conversation's sandbox, and removes its states from the store."""
        self._sessions.delete(str(thread_id))

    def before_agent(self, state: SandboxState, runtime: Any) -> dict[str, Any]:
        run = uuid.uuid4().hex
        if _thread_id() is None:
            runs.current_graph().clean_ups.append(partial(self._sessions.close, SessionKey(run=run)))
        return {"sandbox_run": run}

    def after_agent(self, state: SandboxState, runtime: Any) -> dict[str, Any] | None:
        if _thread_id() is None:
            self._sessions.close(_key(state))
            return None
        with self._session(state) as session:
            mark = session.record(state)
            session.leave(runs.current_graph())
        return {marks.MARK_KEY: mark} if mark else None

    async def aafter_agent(self, state: SandboxState, runtime: Any) -> dict[str, Any] | None:
        # Without this, LangGraph would run the other in the event loop, where it waits for a save or a close.
        return await asyncio.wrap_future(in_background(partial(self.after_agent, state, runtime)))

    @hook_config(can_jump_to=["tools"])
    def before_model(self, state: SandboxState, runtime: Any) -> dict[str, Any] | None:
        with self._session(state) as session:
            return _before_model(state, session)

    @hook_config(can_jump_to=["tools"])
    async def abefore_model(self, state: SandboxState, runtime: Any) -> dict[str, Any] | None:
        async with self._asession(state) as session:
            if session.is_stored or notices.question_to_brief(state["messages"], session) is not None:
                return await asyncio.to_thread(_before_model, state, session)
            return _before_model(state, session)  # nothing in it can block

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        with self._session(request.state) as session:
            ask = partial(steps.run, self._asked(self._briefed(request, session), session), handler)
            control = TurnControl.of(get_config())
            return self._marked(control.unless_cancelled(ask) if control else ask(), request)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        async with self._asession(request.state) as session:
            if session.has_briefing and notices.question_to_brief(request.messages, session) is None:
                briefed = self._briefed(request, session)  # nothing in it can block
            else:
                briefed = await asyncio.to_thread(self._briefed, request, session)
            return self._marked(await steps.arun(self._asked(briefed, session), handler), request)

    # Every tool call holds the session, because a person may edit any call into one of the sandbox's.

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        if held_back := _held_back(request):
            return held_back
        with self._session(request.state) as session:
            result = handler(self._with_our_tool(request))
            return (
                notices.annotated_result(result, request.state["messages"], session)
                if _ran_here(result)
                else result
            )

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        if held_back := _held_back(request):
            return held_back
        async with self._asession(request.state) as session:
            result = await handler(self._with_our_tool(request))
            if _ran_here(result):
                return await asyncio.to_thread(
                    notices.annotated_result, result, request.state["messages"], session
                )
            return result

    @contextlib.contextmanager
    def _session(self, state: Mapping[str, Any]) -> Iterator[AgentSession]:
        with self._held(state) as (session, join):
            if join:
                join()
            yield session

    @contextlib.asynccontextmanager
    async def _asession(self, state: Mapping[str, Any]) -> AsyncIterator[AgentSession]:
        if not self._sessions.is_prepared(_key(state)):
            await asyncio.to_thread(self._sessions.prepare)
        with self._held(state) as (session, join):
            if join:  # on the loop's executor, a wait for a pool would starve the runs that have sandboxes
                await asyncio.wrap_future(in_background(join))
            yield session

    @contextlib.contextmanager
    def _held(self, state: Mapping[str, Any]) -> Iterator[tuple[AgentSession, Callable[[], None] | None]]:
        """Holds the conversation's session. Yields it, and a function to call first if the run is new."""
        run = runs.current_graph()
        key = _key(state)

        def join() -> None:
            self._sessions.take_over(key, session)
            session.join(run, state)

        with self._sessions.hold(key) as session:
            if session.has_joined(run):
                yield session, None
                return
            run.clean_ups.append(partial(session.leave, run))
            try:
                yield session, join
            finally:
                if not run.watched:
                    session.leave(run)

    def _with_our_tool(self, request: ToolCallRequest) -> ToolCallRequest:
        """Puts our tool in the request, as another of the same name would run on the host."""
        ours = (tool for tool in self.tools if tool.name == request.tool_call["name"])
        return request.override(tool=tool) if (tool := next(ours, None)) else request

    def _sees_figures(self, request: Request) -> bool:
        can_see = bool((request.model.profile or {}).get("image_inputs"))
        return can_see if self._show_figures is None else self._show_figures

    def _briefed(self, request: Request, session: AgentSession) -> Request:
        messages = list(request.messages)
        index = notices.question_to_brief(messages, session)
        if index is not None:  # other middleware has replaced the question that had the preface
            messages[index] = notices.with_preface(messages, index, session)
        briefed = (
            self._briefed_last.pop(session, None) or BriefedMessages()
        )  # another run may share the session
        shown = briefed.of(messages, self._sees_figures(request))
        self._briefed_last[session] = briefed
        return request.override(
            messages=shown,
            system_message=suffixed(
                request.system_message or SystemMessage(""), session.briefing.facts, "\n\n"
            ),
        )

    def _asked(self, request: Request, session: AgentSession) -> steps.Steps[Response]:
        response = vetted((yield from recovered(request)) if self.recovers else (yield request))
        return (yield from rerouted(response, request, session.lease.open())) if self.reroutes else response

    def _marked(self, response: Response, request: Request) -> Response:
        if response.result and self._sees_figures(request):
            response.result[0] = noted(response.result[0], sees_figures=True)
        if response.result and (kept := cast(SandboxState, request.state).get("sandbox_state")):
            response.result[0] = noted(response.result[0], mark=marks.mark_for(kept["state"]))
        return response


def _thread_id() -> str | None:
    configurable = get_config().get("configurable", {})
    if factories.served_graph() and not configurable.get(CONFIG_KEY_CHECKPOINTER) and runs.is_outermost():
        return None  # the server gives a stateless run a thread, which no other run ever has
    thread = configurable.get("thread_id")
    return None if thread in (None, "") else str(thread)


def _key(state: Mapping[str, Any]) -> SessionKey:
    return SessionKey(run=state["sandbox_run"]) if (thread := _thread_id()) is None else SessionKey(thread)


def _before_model(state: SandboxState, session: AgentSession) -> dict[str, Any] | None:
    runs.forget_resume()  # the calls that it was for have had their turn
    messages = state["messages"]
    if ordering.calls_are_waiting(messages):
        return {"jump_to": "tools"}
    update: dict[str, Any] = {}
    # Each of these replaces the message with its id.
    if (index := notices.question_to_brief(messages, session)) is not None and messages[index].id:
        question = notices.with_preface(messages, index, session)
        update["messages"] = [noted(question, opens_run=index == len(messages) - 1)]
    elif messages and isinstance(last := messages[-1], ToolMessage) and last.id and session.notice:
        update["messages"] = [suffixed(last, session.notice)]
        session.notice = ""
    if (mark := session.record(state)) and mark != state.get("sandbox_state"):
        update[marks.MARK_KEY] = mark
    return update or None


def _held_back(request: ToolCallRequest) -> ToolResult | None:
    if decisions.batch_was_skipped(request.state):
        return result_for(request.tool_call, decisions.SKIPPED)
    if ordering.must_wait(request.tool_call, request.state["messages"]):
        return Command(update={"messages": []})
    return None


def _ran_here(result: ToolResult) -> TypeGuard[ToolMessage]:
    is_ours = isinstance(result, ToolMessage) and result.name in ordering.TOOL_NAMES
    return is_ours and isinstance(getattr(result, "artifact", None), dict)
