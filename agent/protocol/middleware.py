"""Talks to any model: native tool calls or text, within its context and a limit of steps."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest

from ..prompting.briefing import Briefing
from .evidence import Evidence, identity
from .exchange import Exchange, Protocol, Request, Steps
from .responses import Response


class ProtocolMiddleware(AgentMiddleware[Any, Any, Any]):
    """Goes last in the list, nearest to the model, so that all other middleware sees plain tool calls.

    `briefing` gives that of the sandbox which serves the request in hand.
    """

    def __init__(
        self, protocol: Protocol, max_steps: int, context_tokens: int | None, briefing: Callable[[], Briefing]
    ) -> None:
        self._protocol = protocol
        self._max_steps = max_steps
        self._context_tokens = context_tokens
        self._briefing = briefing
        self._evidence: dict[object, Evidence] = {}

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        steps = self._steps(request)
        try:
            step = next(steps)
            while True:
                try:
                    outcome = handler(step) if isinstance(step, ModelRequest) else step()
                except Exception as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(outcome)
        except StopIteration as end:
            return cast(Response, end.value)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        steps = self._steps(request)
        try:
            step = next(steps)
            while True:
                try:
                    outcome = await (
                        handler(step) if isinstance(step, ModelRequest) else asyncio.to_thread(step)
                    )
                except Exception as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(outcome)
        except StopIteration as end:
            return cast(Response, end.value)

    def _steps(self, request: Request) -> Steps[Response]:
        model = request.model
        evidence = self._evidence.setdefault(identity(model), Evidence.of(model, self._context_tokens))
        return Exchange(request, self._protocol, self._max_steps, evidence, self._briefing()).run()
