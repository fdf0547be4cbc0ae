"""Turns a reply's calls that send Python to the terminal into calls of the `python` tool.

That happens before the reply is stored, so every approval, limit and log meets an ordinary snippet.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolCall

from sandbox import Sandbox
from sandbox.limits import MAX_INPUT_CHARS

from ..prompting.history import input_of
from ..prompting.messages import noted, rewritten
from ..protocol import steps
from ..protocol.responses import Response
from ..protocol.script_snippets import snippet_for
from ..protocol.steps import Request, Steps
from ..protocol.stray_python import bare_python, python_command
from .ordering import TOOL_NAMES
from .registry import current_session
from .tools import source_of


def rerouted(response: Response, request: Request, box: Sandbox) -> Steps[Response]:
    """Returns the response with those calls changed, if the model was offered both tools."""
    reply = response.result[0] if len(response.result) == 1 else None  # or its calls have been refused
    has_both = {*TOOL_NAMES} <= {getattr(tool, "name", None) for tool in request.tools}
    if has_both and isinstance(reply, AIMessage) and any(c["name"] == "terminal" for c in reply.tool_calls):
        response.result[0] = yield partial(_with_snippets, reply, box)
    return response


class ReroutingMiddleware(AgentMiddleware[Any, Any, Any]):
    """Reroutes near the model, so that the user's `middleware` sees the snippets and can withhold a tool."""

    def __init__(self, middleware: Sequence[AgentMiddleware[Any, Any, Any]]) -> None:
        self._reviews = [each for each in middleware if isinstance(each, HumanInTheLoopMiddleware)]

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        return steps.run(self._steps(request), handler)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        return await steps.arun(self._steps(request), handler)

    def _steps(self, request: Request) -> Steps[Response]:
        response: Response = yield request
        if self._would_escape_review():
            return response
        return (yield from rerouted(response, request, current_session().lease.open()))

    def _would_escape_review(self) -> bool:
        rules = [rule for review in self._reviews for rule in review.interrupt_on.items()]
        sees_every_snippet = any(tool == "python" and not rule.get("when") for tool, rule in rules)
        return any(tool == "terminal" for tool, _ in rules) and not sees_every_snippet


def _with_snippets(reply: AIMessage, box: Sandbox) -> AIMessage:
    calls: list[ToolCall] = []
    commands: dict[str, str] = {}
    for call in reply.tool_calls:
        text = call["args"].get("command") if call["name"] == "terminal" else None
        if isinstance(text, str) and len(text) <= MAX_INPUT_CHARS:
            code, is_wrapped = _snippet(source_of(text), calls, box)
            if code:
                call = {**call, "name": "python", "args": {"code": code}}
                commands |= {call["id"] or "": text} if is_wrapped else {}
        calls.append(call)
    if calls == reply.tool_calls:
        return reply
    return noted(rewritten(reply, calls), commands=commands) if commands else rewritten(reply, calls)


def _snippet(text: str, earlier: Sequence[ToolCall], box: Sandbox) -> tuple[str | None, bool]:
    """Returns the snippet for a command, if any, and whether it has more in it than the model wrote."""
    if not (command := python_command(text, box.policy)):
        return bare_python(text, box.policy, partial(_variables, box)), False
    # The reply's earlier calls have yet to run, and may change the file or the terminal's folder.
    may_move = any(call["name"] == "terminal" and re.search(r"\bcd\b", input_of(call)) for call in earlier)
    if may_move or (earlier and command.path):
        return None, False
    code = snippet_for(command, box)
    return code, code != command.code


def _variables(box: Sandbox) -> dict[str, str]:
    with contextlib.suppress(OSError):  # a snippet can break the session so that it cannot say
        return box.variables()
    return {}
