"""Gives the requests of a later try their temperature, in the way that each provider takes it."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware

from ..protocol.evidence import identity, unstreamed
from ..protocol.responses import Response
from ..protocol.steps import Request, Steps, arun, run
from .progress import TriesState

LATER_TEMPERATURE = 0.7  # the first try is asked exactly as if it were the only one


class SamplingMiddleware(AgentMiddleware[Any, Any, Any]):
    """Varies a later try's requests, and streams no reply that may lose.

    It goes last in the list, where the model is the one that is really asked and its errors are unchanged.
    """

    def __init__(self) -> None:
        self._refusing: set[object] = set()  # the models that take no temperature

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        return run(self._steps(request), handler)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        return await arun(self._steps(request), handler)

    def _steps(self, request: Request) -> Steps[Response]:
        progress = cast(TriesState, request.state)["sandbox_try"]
        number = progress["number"]
        if progress["may_lose"]:
            request = request.override(model=unstreamed(request.model))
        if number == 1:
            return cast(Response, (yield request))
        request = _drawn_afresh(request, number)
        if identity(request.model) not in self._refusing:
            try:
                return cast(Response, (yield at_temperature(request, LATER_TEMPERATURE)))
            except Exception as error:
                # Reasoning models refuse one, and sample anyway. Behind a gateway, no name tells which do.
                if "temperature" not in str(error).lower():
                    raise
            response: Response = yield request
            self._refusing.add(identity(request.model))
            return response
        return cast(Response, (yield request))


def _drawn_afresh(request: Request, number: int) -> Request:
    """Keeps LangChain's cache, or a fixed seed, from giving every later try the same reply."""
    changes: dict[str, object] = {"cache": False}
    if isinstance(seed := getattr(request.model, "seed", None), int):
        changes["seed"] = seed + number
    return request.override(model=request.model.model_copy(update=changes))


def at_temperature(request: Request, temperature: float) -> Request:
    model = request.model
    if hasattr(model, "num_ctx"):  # Ollama takes it only among `options`, which would replace all the others
        return request.override(model=model.model_copy(update={"temperature": temperature}))
    settings: dict[str, object] = {"temperature": temperature}
    if "temperature" in (extra_body := _extra_body(model)):  # the clients let that win
        settings["extra_body"] = {**extra_body, "temperature": temperature}
    return request.override(model_settings={**request.model_settings, **settings})


def is_greedy(model: object) -> bool:
    """Says whether the model is set to a temperature of 0."""
    return bool(_extra_body(model).get("temperature", getattr(model, "temperature", None)) == 0)


def _extra_body(model: object) -> dict[str, Any]:
    model_kwargs = getattr(model, "model_kwargs", None) or {}
    return getattr(model, "extra_body", None) or model_kwargs.get("extra_body") or {}
