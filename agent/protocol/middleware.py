"""Talks to any model: native tool calls or text, within its context and a limit of steps."""

from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from langchain.agents.middleware import AgentMiddleware

from ..prompting.briefing import Briefing
from ..prompting.portable import PortableMessages
from ..prompting.views import ConversationView
from .evidence import ModelEvidence, identity
from .exchange import ModelExchange, Protocol
from .preamble import Preamble
from .responses import Response
from .steps import Request, Steps, arun, run

_STEPS = 12
_STEPS_IN_A_PROJECT = 60  # reading, editing and testing take a step each, many times over


class ProtocolMiddleware(AgentMiddleware[Any, Any, Any]):
    """Fits each request to the model, and turns each reply into plain tool calls.

    It goes last in the list, nearest to the model, so that all other middleware sees those calls.

    `briefing` gives that of the sandbox which serves the request in hand.
    """

    def __init__(
        self,
        protocol: Protocol,
        max_steps: int | None,
        context_tokens: int | None,
        briefing: Callable[[], Briefing],
    ) -> None:
        self._protocol = protocol
        self._max_steps = max_steps
        self._context_tokens = context_tokens
        self._briefing = briefing
        self._evidence: dict[object, ModelEvidence] = {}
        self._latest: WeakKeyDictionary[Briefing, tuple[ModelEvidence, Preamble, ConversationView]] = (
            WeakKeyDictionary()
        )

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        return run(self._steps(request), handler)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        return await arun(self._steps(request), handler)

    def _steps(self, request: Request) -> Steps[Response]:
        model = identity(request.model)
        briefing = self._briefing()
        max_steps = self._max_steps or (_STEPS_IN_A_PROJECT if briefing.box.core.project else _STEPS)
        if model not in self._evidence:
            self._evidence.setdefault(model, ModelEvidence.of(request.model, self._context_tokens))
        evidence = self._evidence[model]
        # Taken out meanwhile, as another run may share the sandbox.
        was, preamble, view = self._latest.pop(briefing, (None, None, None))
        if was is not evidence or not preamble or not preamble.serves(request):
            preamble = Preamble(request)
            view = None
        if not view or not view.can_take(request.messages):
            view = ConversationView(
                max_steps, evidence.count, PortableMessages(evidence.author, preamble.arguments)
            )
        view.take(request.messages)
        exchange = ModelExchange(request, self._protocol, max_steps, evidence, briefing, preamble, view)
        response = yield from exchange.run()
        self._latest[briefing] = evidence, preamble, view
        return response
