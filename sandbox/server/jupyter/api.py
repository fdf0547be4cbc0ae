"""Serves Jupyter's REST calls and its WebSocket.

A request for a new kernel can carry a path and an environment. Only its name is read, and only compared.
"""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from importlib.metadata import version

from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from ...box import Sandbox
from ...text import printable
from ..guard import LINKS_PATH, owner_of, response_to
from ..manager import Manager
from ..names import KERNEL
from ..refusals import RequestRefused, TooMany
from ..session import ServerSession
from ..workers import in_thread
from . import introspection, messages
from .kernel import Kernel
from .links import FileLinks
from .mailboxes import MAX_CONNECTIONS, Mailbox
from .messages import JsonObject

_NAME = "python3"  # what notebooks and clients ask for unless told otherwise
_SPEC = {
    "name": _NAME,
    "spec": {
        "argv": [],
        "env": {},
        "display_name": "Python 3 (Sandcell)",
        "language": "python",
        "interrupt_mode": "message",
        "metadata": {"debugger": False},
    },
    "resources": {},
}
_CLOSING_SECONDS = 5


class _NoSuchSpec(RequestRefused):
    status = 404
    reason = "no_such_kernelspec"

    def __init__(self) -> None:
        super().__init__(f"The only kernel here is {_NAME}.")


def routes(manager: Manager, links_url: str | None) -> list[BaseRoute]:
    """Returns all of Jupyter's routes but those for files, which http/contents.py has."""
    links = FileLinks(manager, links_url) if links_url else None
    api = _JupyterFront(manager, links)
    manager.lifespans.append(api.running())
    found: list[BaseRoute] = [
        Route("/api", api.about),
        Route("/api/kernelspecs", api.specs),
        Route("/api/kernelspecs/{name}", api.spec),
        Route("/api/kernels", api.kernels, methods=["GET", "POST"]),
        Route("/api/kernels/{id}", api.kernel, methods=["GET", "DELETE"]),
        Route("/api/kernels/{id}/interrupt", api.interrupt, methods=["POST"]),
        Route("/api/kernels/{id}/restart", api.restart, methods=["POST"]),
        WebSocketRoute("/api/kernels/{id}/channels", api.channels),
    ]
    if links:
        manager.lifespans.append(links.running())
        found.append(Route(LINKS_PATH + "{key}/{name}", links.follow))
    return found


class _JupyterFront:
    def __init__(self, manager: Manager, links: FileLinks | None) -> None:
        self._links = links
        self._manager = manager

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._info = await in_thread(self._manager.factory.inspect, _kernel_info)
        yield

    async def about(self, request: Request) -> Response:
        return JSONResponse({"version": self._info["implementation_version"]})

    async def specs(self, request: Request) -> Response:
        return JSONResponse({"default": _NAME, "kernelspecs": {_NAME: _SPEC}})

    async def spec(self, request: Request) -> Response:
        if request.path_params["name"] != _NAME:
            raise _NoSuchSpec
        return JSONResponse(_SPEC)

    async def kernels(self, request: Request) -> Response:
        owner = owner_of(request.scope)
        if request.method != "POST":
            return JSONResponse([_model(session) for session in self._manager.list(owner, KERNEL)])
        try:
            name = (json.loads(await request.body() or "{}") or {}).get("name")
        except (ValueError, AttributeError, RecursionError):
            raise RequestRefused("The body must be a JSON object, or empty.") from None
        if name and name not in (_NAME, "python"):
            raise _NoSuchSpec
        session = await self._manager.create(owner, KERNEL)
        return JSONResponse(_model(session), 201, {"Location": f"/api/kernels/{session.id}"})

    async def kernel(self, request: Request) -> Response:
        session = self._session(request)
        if request.method != "DELETE":
            return JSONResponse(_model(session))
        await self._manager.end(session)
        return Response(status_code=204)

    async def interrupt(self, request: Request) -> Response:
        self._kernel(request).interrupt()
        return Response(status_code=204)

    async def restart(self, request: Request) -> Response:
        await (kernel := self._kernel(request)).restart()
        return JSONResponse(_model(kernel.session))

    async def channels(self, socket: WebSocket) -> None:
        try:
            kernel = self._kernel(socket)
            if not (mailbox := kernel.mailboxes.connect(socket.query_params.get("session_id", ""))):
                raise TooMany(f"This kernel has {MAX_CONNECTIONS} connections. Close one first.")
        except RequestRefused as refusal:
            return await socket.send_denial_response(response_to(refusal))
        is_v1 = messages.V1 in socket.scope["subprotocols"]
        evicted = mailbox.evicted
        tasks: list[asyncio.Task[object]] = []
        try:
            await socket.accept(messages.V1 if is_v1 else None)
            work = _listen(socket, kernel, mailbox, is_v1), _deliver(socket, mailbox, is_v1), evicted.wait()
            tasks = [asyncio.create_task(each) for each in work]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            if mailbox.evicted is evicted and mailbox in kernel.mailboxes.connected:
                kernel.mailboxes.disconnect(mailbox)
        fault = tasks[0].result() if tasks[0].done() else None
        code = 1007 if fault else 1008 if evicted.is_set() else 1000
        with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):  # it has gone, or is stuck
            async with asyncio.timeout(_CLOSING_SECONDS):
                await socket.close(code, str(fault or mailbox.ending or "The client has connected again."))

    def _session(self, request: HTTPConnection) -> ServerSession:
        return self._manager.get(owner_of(request.scope), KERNEL, request.path_params["id"])

    def _kernel(self, request: HTTPConnection) -> Kernel:
        session = self._session(request)
        if isinstance(session.attachment, Kernel):
            return session.attachment
        return Kernel(self._manager, session, self._info, self._links)


async def _listen(socket: WebSocket, kernel: Kernel, mailbox: Mailbox, is_v1: bool) -> ValueError | None:
    """Passes requests to the kernel until the client leaves. Returns the error if one is malformed."""
    connection = secrets.token_hex(4)
    while (frame := await socket.receive())["type"] == "websocket.receive":
        try:
            request = messages.read(frame.get("text") or frame.get("bytes") or "", is_v1)
        except ValueError as error:
            return error
        kernel.receive(request, mailbox, connection)
        await asyncio.sleep(0)  # a flood of requests must not keep the loop to itself
    return None


async def _deliver(socket: WebSocket, mailbox: Mailbox, is_v1: bool) -> None:
    evicted = mailbox.evicted
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):
        while (message := await mailbox.peek()) and not evicted.is_set():
            await (socket.send_bytes(message.as_v1()) if is_v1 else socket.send_text(message.as_json()))
            mailbox.sent(message)


def _model(session: ServerSession) -> JsonObject:
    kernel = session.attachment if isinstance(session.attachment, Kernel) else None
    return {
        "id": session.id,
        "name": _NAME,
        "last_activity": messages.timestamp(datetime.fromtimestamp(session.last_used, UTC)),
        "execution_state": "busy" if kernel and kernel.is_busy else "idle",
        "connections": len(kernel.mailboxes.connected) if kernel else 0,
    }


def _kernel_info(box: Sandbox) -> JsonObject:
    python = printable(str(box.call_isolated(introspection.python_version))[:20])
    return {
        "protocol_version": messages.PROTOCOL,
        "implementation": "sandcell",
        "implementation_version": version("sandcell"),
        "language_info": {
            "name": "python",
            "version": python,
            "mimetype": "text/x-python",
            "file_extension": ".py",
            "codemirror_mode": {"name": "ipython", "version": 3},
            "pygments_lexer": "ipython3",
            "nbconvert_exporter": "python",
        },
        "banner": f"Python {python} in a sandbox. A cell gets {box.limits.timeout:g} s. "
        + box.describe_network(),
        "help_links": [],
        "debugger": False,
    }
