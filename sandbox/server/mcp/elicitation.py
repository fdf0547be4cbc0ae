"""Puts a sandbox's requests for approval to the person behind an MCP client.

A snippet can ask in mid-run. Since revision 2026-07-28 a server asks by ending the request, and the client
answers by repeating it, so the call has to outlast its request.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from mcp import MCPError, types
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types.version import is_version_at_least

from ...approval import Approval, Approver
from ...text import printable
from .progress import LiveOutput, wants_progress

ToolReply = types.CallToolResult | types.InputRequiredResult
Work = Callable[[Approver | None, LiveOutput | None], Awaitable[types.CallToolResult]]
_NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}  # accepting the form is the yes
_ANSWER_SECONDS = 600  # the SDK takes no later answer


def can_ask(client: types.ClientCapabilities | None) -> bool:
    asks = client.elicitation if client else None
    return asks is not None and (asks.form is not None or asks.url is None)


def _sending(
    output: LiveOutput | None, context: Context[Any, Any]
) -> contextlib.AbstractAsyncContextManager[None]:
    return output.sent_to(context) if output else contextlib.nullcontext()


class _PausableCall:
    """A tool call that runs as a task of its own, so that it can wait for an answer between requests."""

    def __init__(self, work: Work, output: LiveOutput | None) -> None:
        self.output = output
        self._loop = asyncio.get_running_loop()
        self._asked = asyncio.Queue[Approval]()
        self._answer = Future[bool]()
        self._abandoned = False
        self.task = asyncio.ensure_future(work(self._approve, output))

    async def next_question(self, context: Context[Any, Any]) -> str | None:
        """Waits for the call's next question. Returns None when the call has ended."""
        waiting = asyncio.ensure_future(self._asked.get())
        try:
            async with _sending(self.output, context):
                await asyncio.wait([waiting, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if self.task.done():
            return None
        request = waiting.result()
        return printable(f"{request.reason}\nAllow this {request.tool} call?\n\n{request.input}")

    def answer(self, result: object) -> None:
        if not self._answer.done():
            self._answer.set_result(isinstance(result, types.ElicitResult) and result.action == "accept")

    def abandon(self) -> None:
        self._abandoned = True
        self.answer(None)

    def _approve(self, request: Approval) -> bool:
        """Waits for the person's answer. It is called on the sandbox's thread."""
        self._answer = answer = Future[bool]()
        if self._abandoned:
            return False
        self._loop.call_soon_threadsafe(self._asked.put_nowait, request)
        try:
            return answer.result(_ANSWER_SECONDS)
        except TimeoutError:
            return False


class Elicitor:
    """Runs the tool calls of one sandbox, and asks the client whenever one needs approval."""

    def __init__(self) -> None:
        self._paused: dict[str, _PausableCall] = {}

    async def run(self, context: Context[Any, Any], work: Work) -> ToolReply:
        """Starts `work`, or resumes a paused call. `work` gets no approver if the client cannot ask."""
        if context.request_state is not None:
            if not (call := self._paused.pop(context.request_state, None)):
                raise ToolError("That step no longer waits for an answer, and took it for a no.")
            call.answer((context.input_responses or {}).get("approval"))
        else:
            self.abandon_questions()
            output = LiveOutput() if wants_progress(context) else None
            if not can_ask(context.client_capabilities):
                async with _sending(output, context):
                    return await work(None, output)
            call = _PausableCall(work, output)
        try:
            while (question := await call.next_question(context)) is not None:
                if is_version_at_least(context.protocol_version or "", "2026-07-28"):
                    self._paused[token := secrets.token_hex()] = call
                    form = types.ElicitRequestFormParams(message=question, requested_schema=_NO_FIELDS)
                    requests: types.InputRequests = {"approval": types.ElicitRequest(params=form)}
                    return types.InputRequiredResult(input_requests=requests, request_state=token)
                try:
                    call.answer(await context.session.elicit_form(question, _NO_FIELDS, context.request_id))
                except MCPError:
                    call.answer(None)
            return call.task.result()
        except BaseException:
            call.abandon()
            call.task.cancel()
            raise

    def abandon_questions(self) -> None:
        """Answers no to every open question, which would otherwise hold back the client's next call."""
        while self._paused:
            self._paused.popitem()[1].abandon()
