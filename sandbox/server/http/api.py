"""Puts the routes together, and describes them."""

import importlib.metadata

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match

from ...errors import SandboxError
from ..manager import Manager
from ..refusals import RequestRefused
from . import admin, calls, contents, errors, files, history, jobs, run_code, sessions
from .client import Services
from .models import Error, OutputEvent

_ROUTERS = (
    calls.router,
    sessions.router,
    files.router,
    history.router,
    jobs.router,
    admin.router,
    run_code.router,
    contents.router,
)
_DESCRIPTION = """\
Python sessions and terminals behind a boundary. A session belongs to the token that named it.

Code that fails still gives status 200, with a Result that says how. Every other failure is an Error.
"""


def create_api(manager: Manager) -> FastAPI:
    api = FastAPI(
        title="Sandcell",
        version=importlib.metadata.version("sandcell"),
        description=_DESCRIPTION,
        docs_url=None,  # no page is ever served from this origin
        redoc_url=None,
        redirect_slashes=False,  # a client turns `files/..` into the session's address with a slash
        generate_unique_id_function=_operation_id,
        responses={
            "4XX": {"model": Error, "description": "The request is refused."},
            "5XX": {"model": Error, "description": "The server cannot do it now."},
        },
        exception_handlers={
            Exception: _failed,  # Starlette raises this one again, for the log
            SandboxError: _failed,
            OSError: _failed,
            RequestValidationError: _invalid,
            HTTPException: _unrouted,
        },
    )
    api.state.services = Services(manager)
    for router in _ROUTERS:
        api.include_router(router)
    description = api.openapi()  # the guard checks the token, so no route declares it
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    # No route's JSON holds one, so FastAPI leaves it out.
    description["components"]["schemas"]["OutputEvent"] = OutputEvent.model_json_schema()
    return api


def _operation_id(route: APIRoute) -> str:
    return to_camel(route.name)


async def _failed(request: Request, error: Exception) -> Response:
    return errors.reply_to(error).response()


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    problems = [f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in error.errors()[:5]]
    if isinstance(error.body, bytes):
        problems = ["Send the body as JSON, with `Content-Type: application/json`"]
    return await _failed(request, RequestRefused("; ".join(problems) + "."))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    if error.status_code == errors.NoSuchRoute.status:
        return await _failed(request, errors.NoSuchRoute())
    if error.status_code != errors.WrongMethod.status:
        return await _failed(request, RequestRefused("The body is not JSON in UTF-8."))
    routes = [route for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute)]
    fitting = [route for route in routes if route.matches(request.scope)[0] is not Match.NONE]
    allowed = ", ".join(sorted(method for route in fitting for method in route.methods or ())) or "GET"
    response = await _failed(request, errors.WrongMethod(f"This address takes {allowed}."))
    response.headers["Allow"] = allowed
    return response
