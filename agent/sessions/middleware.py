"""SandboxMiddleware: gives any `create_agent` the two tools, and each conversation a sandbox of its own."""

import asyncio
import base64
import contextlib
import inspect
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import PrivateStateAttr, ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.config import get_config
from langgraph.types import Command

from sandbox import Pool, Sandbox

from ..prompting import briefing
from ..prompting.history import ASIDE, paired, prefixed, turn_start
from ..protocol.corrections import vetted
from .registry import Session, Sessions
from .tools import PythonTool, TerminalTool

ToolResult = ToolMessage | Command[Any]
STATE_GONE = "[sandcell] This is a new sandbox: the variables, imports and files of earlier steps are gone."
_TOOLS = {"python": PythonTool, "terminal": TerminalTool}
_MOST_FIGURES = 4
_MOST_FIGURE_BYTES = 3_000_000


class SandboxState(AgentState[Any]):
    sandbox_run: NotRequired[Annotated[str, PrivateStateAttr]]


class SandboxMiddleware(AgentMiddleware[SandboxState, Any, Any]):
    """Each `thread_id` gets its own sandbox. A run with no `thread_id` gets one for that run alone.

    Args:
        sandbox: one that the caller owns and closes, used for every conversation.
        pool: where new sandboxes come from.
        idle_timeout: seconds without use after which a conversation's sandbox is closed; None for never.
        show_figures: whether the model is shown figures. By default, if its profile says that it can see.
        sandbox_options: the arguments of `Sandbox`.
    """

    state_schema = SandboxState

    def __init__(
        self,
        *,
        sandbox: Sandbox | None = None,
        pool: Pool | None = None,
        idle_timeout: float | None = 1800,
        show_figures: bool | None = None,
        **sandbox_options: Any,
    ) -> None:
        if (sandbox is not None) + (pool is not None) + bool(sandbox_options) > 1:
            raise ValueError("Give only one of sandbox=, pool= and the options of a new Sandbox.")
        if idle_timeout is not None and not idle_timeout > 0:
            raise ValueError(f"idle_timeout must be positive or None, and is {idle_timeout!r}.")
        inspect.signature(Sandbox).bind(**sandbox_options)  # a misspelt option fails now, not mid-run
        self.tools = [tool() for tool in _TOOLS.values()]
        self._borrowed = sandbox is not None
        self._show_figures = show_figures
        self._sessions = Sessions(
            lambda: sandbox or (pool.take() if pool is not None else Sandbox(**sandbox_options)),
            None if self._borrowed else idle_timeout,
        )

    def sandbox_for(self, thread_id: object) -> Sandbox:
        """The conversation's sandbox, to put files in or take them out. Starts it if need be."""
        with self._sessions.hold("" if self._borrowed else f"thread {thread_id}") as session:
            return self._sessions.box_of(session)

    def close(self, thread_id: object = None) -> None:
        """Closes one conversation's sandbox, or all. Any that are left close when the process ends."""
        if thread_id is not None:
            self._sessions.close(f"thread {thread_id}")
        elif not self._borrowed:
            self._sessions.close_all()

    def before_agent(self, state: SandboxState, runtime: Any) -> dict[str, Any]:
        return {"sandbox_run": uuid.uuid4().hex}

    def after_agent(self, state: SandboxState, runtime: Any) -> None:
        self._sessions.close(f"run {state.get('sandbox_run')}")

    @hook_config(can_jump_to=["tools"])
    def before_model(self, state: SandboxState, runtime: Any) -> dict[str, Any] | None:
        # LangChain starts a reply's calls all at once. Only the first of ours runs; the others return
        # nothing and are sent again from here. Unlike waiting on a lock, this cannot hang on an approval.
        waiting = isinstance(state["messages"][-1], ToolMessage) and _unanswered(state["messages"])
        return {"jump_to": "tools"} if waiting else None

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with self._session(request.state) as session:
            return vetted(handler(self._briefed(request, session)))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        with self._session(request.state) as session:
            return vetted(await handler(await asyncio.to_thread(self._briefed, request, session)))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        if request.tool_call["name"] not in _TOOLS:
            return handler(request)
        if _must_wait(request):
            return Command(update={"messages": []})
        with self._session(request.state) as session:
            return _stamped(handler(self._bound(request, session)), request, session)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        if request.tool_call["name"] not in _TOOLS:
            return await handler(request)
        if _must_wait(request):
            return Command(update={"messages": []})
        with self._session(request.state) as session:
            bound = await asyncio.to_thread(self._bound, request, session)
            return _stamped(await handler(bound), request, session)

    @contextlib.contextmanager
    def _session(self, state: Mapping[str, Any]) -> Iterator[Session]:
        thread_id = get_config().get("configurable", {}).get("thread_id")
        key = f"run {state['sandbox_run']}" if thread_id in (None, "") else f"thread {thread_id}"
        with self._sessions.hold("" if self._borrowed else key) as session:
            yield session

    def _bound(self, request: ToolCallRequest, session: Session) -> ToolCallRequest:
        return request.override(
            tool=_TOOLS[request.tool_call["name"]](sandbox=self._sessions.box_of(session))
        )

    def _briefed(self, request: ModelRequest[Any], session: Session) -> ModelRequest[Any]:
        box = self._sessions.box_of(session)
        turn, facts, files = session.briefing
        # Once a turn, so that servers can cache the prompt.
        if turn != (run := request.state.get("sandbox_run", "")):
            packages = box.packages()
            facts, files = briefing.facts(box, packages), briefing.files(box, packages)
            session.briefing = run, facts, files
        messages = paired(request.messages)
        # What files hold is not ours to vouch for, so it goes with the question and not in the system prompt.
        notes = [STATE_GONE * _state_is_gone(messages, session), files]
        if messages and any(notes):
            start = turn_start(messages)
            messages[start] = prefixed(messages[start], "\n".join(filter(None, notes)))
        can_see = (request.model.profile or {}).get("image_inputs")
        if can_see if self._show_figures is None else self._show_figures:
            messages += _figures(messages, box)
        system = request.system_message or SystemMessage("")
        content = system.content
        joined = (
            f"{content}\n\n{facts}".strip()
            if isinstance(content, str)
            else [*content, {"type": "text", "text": facts}]
        )
        return request.override(
            messages=messages, system_message=system.model_copy(update={"content": joined})
        )


def _since_reply(messages: Sequence[AnyMessage]) -> list[ToolMessage]:
    last = max((i for i, message in enumerate(messages) if not isinstance(message, ToolMessage)), default=-1)
    return [message for message in messages[last + 1 :] if isinstance(message, ToolMessage)]


def _unanswered(messages: Sequence[AnyMessage]) -> list[str | None]:
    """The ids of the latest reply's sandbox calls that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return [c["id"] for c in message.tool_calls if c["name"] in _TOOLS and c["id"] not in answered]
        answered.add(getattr(message, "tool_call_id", ""))
    return []


def _must_wait(request: ToolCallRequest) -> bool:
    return request.tool_call["id"] in _unanswered(request.state["messages"])[1:]


def _state_is_gone(messages: Sequence[AnyMessage], session: Session) -> bool:
    for message in reversed(messages):
        if isinstance(artifact := getattr(message, "artifact", None), dict) and "sandbox_id" in artifact:
            return bool(artifact["sandbox_id"] != session.id)
    return False


def _stamped(result: ToolResult, request: ToolCallRequest, session: Session) -> ToolResult:
    if isinstance(result, ToolMessage) and isinstance(result.artifact, dict):
        result.artifact["sandbox_id"] = session.id
        result.status = "success" if result.artifact.get("status") == "ok" else "error"
        if _state_is_gone(request.state["messages"], session):
            result.content = f"{STATE_GONE}\n{result.text}"
    return result


def _figures(messages: Sequence[AnyMessage], box: Sandbox) -> list[AnyMessage]:
    """The pictures of the latest step. They go in a user message, as few servers take them in a result."""
    ours = (m.artifact for m in _since_reply(messages) if m.name in _TOOLS and isinstance(m.artifact, dict))
    paths = [path for artifact in ours for path in artifact.get("files", []) if path.endswith(".png")]
    blocks: list[str | dict[Any, Any]] = []
    for path in paths[-_MOST_FIGURES:]:
        with contextlib.suppress(OSError):
            data = box.read_file(path, head=_MOST_FIGURE_BYTES)
            if data.startswith(b"\x89PNG") and len(data) < _MOST_FIGURE_BYTES:
                blocks.append(
                    {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": "image/png"}
                )
    caption = {"type": "text", "text": "The figures that the last step made:"}
    return [HumanMessage([caption, *blocks], id=ASIDE)] if blocks else []
