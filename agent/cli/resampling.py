"""Has a model that always picks the likeliest word sample, for a question that is asked again."""

from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware

from ..protocol.responses import Response
from ..protocol.steps import Request
from ..tries.sampling import at_temperature, is_greedy

_TEMPERATURE = 0.7


class Resampling(AgentMiddleware[Any, Any, Any]):
    """Raises a temperature of 0, such as the embedded model's. Any other model samples already."""

    is_on = False

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        if self.is_on and is_greedy(request.model):
            request = at_temperature(request, _TEMPERATURE)
        return handler(request)
