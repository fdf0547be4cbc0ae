"""The ASGI application: the guard, then the fronts."""

import logging
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import SandboxError, ServerUnavailable
from . import jupyter
from .guard import HEALTH_PATH, METRICS_PATH, OWNER, AccessRules, RequestGuard, owner_of, response_to
from .http import front as http
from .http.errors import NoSuchRoute
from .manager import Manager
from .mcp import http as mcp
from .native import front as native
from .refusals import RequestRefused
from .revocations import Revocations

_log = logging.getLogger("uvicorn.error")  # on which repeats are held back


def create_app(
    manager: Manager, access: AccessRules, check_room: Callable[[], None], revocations: Revocations
) -> ASGIApp:
    """Builds the application. `check_room` must raise RequestRefused when no connection is to spare."""

    async def health(request: Request) -> Response:
        return (
            JSONResponse({"status": "stopping"}, 503) if manager.stopping else JSONResponse({"status": "ok"})
        )

    async def metrics(request: Request) -> Response:
        text = manager.metrics_for(owner_of(request.scope), is_only_token=len(access.tokens) == 1)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def failed(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestRefused):
            return response_to(error)
        if isinstance(error, OSError):  # such as a full disk; its paths are not for clients
            _log.warning("A request failed: %s", error)
            error = ServerUnavailable(f"The server failed: {error.strerror or 'see its log'}.")
        return JSONResponse({"message": str(error), "reason": "sandbox"}, 500)

    async def unrouted(request: Request, error: Exception) -> Response:
        return response_to(NoSuchRoute())

    app = Starlette(
        routes=[
            Route(HEALTH_PATH, health),
            Route(METRICS_PATH, metrics),
            *native.routes(manager),
            *mcp.routes(manager),
            *http.routes(manager),
            *jupyter.routes(manager, access.links_url),
        ],
        exception_handlers={SandboxError: failed, OSError: failed, NoSuchRoute.status: unrouted},
        lifespan=lambda app: manager.running(),
    )

    async def admitted(scope: Scope, receive: Receive, send: Send) -> None:
        if OWNER in scope:
            await revocations.wait_for(owner_of(scope))
        await app(scope, receive, send)

    return RequestGuard(admitted, access, manager.quotas.request_bytes, manager.metrics, check_room)
