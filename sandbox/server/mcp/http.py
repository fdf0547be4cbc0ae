"""MCP over streamable HTTP: the tools of `sandcell mcp`, and a sandbox for each client's session.

Revision 2026-07-28 has no sessions, so nothing in its requests tells one client from another. It is served
at /mcp/NAME, a named sandbox. Elsewhere the client is offered the earlier revisions, and falls back.

A client sends DELETE with its session's id whenever it closes, and a named sandbox is meant to outlast that.
So only a DELETE that names no session ends one.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any

import anyio
import pydantic_core
from mcp import types
from mcp.server.connection import Connection
from mcp.server.lowlevel.server import Server
from mcp.server.mcpserver import Context
from mcp.server.runner import serve_connection
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Message, Receive, Scope, Send

from ..guard import owner_of
from ..manager import Manager
from ..refusals import Refusal
from ..sample import look_at_a_sandbox
from ..session import Session
from .elicitation import can_ask
from .tools import Description, Desk, with_tools

_KIND, _NAMED = "mcp", "mcp-named"
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_DESK = "sandcell.desk"
_LINK_SECONDS = 60  # with no request; the next one makes another link
_PING_SECONDS = 15
_PATIENCE = 1 / 20  # of the idle time: from the end of a client's stream until its sandbox sleeps
_MOST_UNANSWERED = 64
_LEAVING_SECONDS = 60  # from a refused DELETE until that client's session, which has no sandbox, is dropped


def routes(manager: Manager) -> list[BaseRoute]:
    front = _Front(manager)
    manager.lifespans.append(front.running())
    return [Route("/mcp", front), Route("/mcp/", front), Route("/mcp/{name}", front)]


class _Link:
    """The SDK's transport for one session. It is made from the record, so a session outlasts a restart."""

    def __init__(self, session: Session) -> None:
        self._record = session.record
        # Only a stream can carry a question; plain JSON is quicker.
        self.transport = StreamableHTTPServerTransport(
            session.id, is_json_response_enabled=not session.record["asks"], idle_timeout=_LINK_SECONDS
        )
        self.connection: Connection | None = None
        self.ready = asyncio.Event()
        self._life = anyio.CancelScope()

    @property
    def is_open(self) -> bool:
        idle = self.transport.idle_scope
        return not (self._life.cancel_called or (idle and idle.cancel_called))

    async def run(self, server: Server[Any]) -> None:
        try:
            async with self.transport.connect() as streams:
                dispatcher = JSONRPCDispatcher[Any](*streams, inline_methods=frozenset({"initialize"}))
                capabilities: dict[str, Any] = {"elicitation": {}} if self._record["asks"] else {}
                self.connection = Connection.from_envelope(
                    self._record["version"], None, capabilities, outbound=dispatcher
                )
                self.ready.set()
                assert self.transport.idle_scope
                with self._life, self.transport.idle_scope:
                    await serve_connection(server, dispatcher, connection=self.connection, lifespan_state={})
        finally:
            self.close()
            self.ready.set()
            await self.transport.terminate()

    def close(self) -> None:
        self._life.cancel()


class _Front:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._links: dict[Session, _Link] = {}
        self._streams: dict[Session, asyncio.Event] = {}  # setting it ends the stream
        self._leaving: dict[Session, asyncio.TimerHandle] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tools = with_tools(await look_at_a_sandbox(self._manager, Description.of), _desk_of)
        tools.streamable_http_app(
            max_request_body_size=self._manager.caps.request_bytes,
            transport_security=TransportSecuritySettings(
                enable_dns_rebinding_protection=False
            ),  # the guard's
        )
        self._sdk = tools.session_manager
        self._manager.spawn(self._end_streams())
        async with self._sdk.run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": (body := await request.body())}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        message = _object_in(body)
        try:
            response = await self._serve(Request(scope, receive_again), message, send)
        except Refusal as refusal:
            response = _error(message, refusal.status, str(refusal))
        if response:
            await response(scope, receive, send)

    async def _serve(self, request: Request, message: dict[str, Any], send: Send) -> Response | None:
        """A response, unless the SDK has sent one."""
        owner, named = owner_of(request.scope), None
        if (name := request.path_params.get("name")) is not None:
            if not _NAME.fullmatch(name):
                raise Refusal("A sandbox's name has 1 to 64 letters, digits, dots, dashes or underscores.")
            if request.method == "DELETE":
                return await self._delete_named(owner, name, request.headers.get(MCP_SESSION_ID_HEADER))
            named = await self._manager.named(owner, _NAMED, name, start=False)
            request.scope[_DESK] = _desk(named)
        version = request.headers.get(MCP_PROTOCOL_VERSION_HEADER, LATEST_HANDSHAKE_VERSION)
        if version not in HANDSHAKE_PROTOCOL_VERSIONS:
            if not named:
                return _offer_sessions(message, version)
            await self._sdk.handle_request(request.scope, request.receive, send)
        elif (session_id := request.headers.get(MCP_SESSION_ID_HEADER)) is not None:
            session = self._manager.get(owner, _KIND, session_id)
            request.scope.setdefault(_DESK, _desk(session))
            return await self._continue(session, request, message, send)
        elif request.method == "POST" and message.get("method") == "initialize":
            await self._begin(owner, request, message, send)
        else:
            raise Refusal("Begin with an initialize request, and then send its Mcp-Session-Id header.")
        return None

    async def _delete_named(self, owner: str, name: str, session_id: str | None) -> Response:
        if session_id is None:
            await self._manager.end(self._manager.get(owner, _NAMED, name))
            return Response()
        session = self._manager.get(owner, _KIND, session_id)
        if session.never_used and session not in self._leaving:
            loop = asyncio.get_running_loop()
            self._leaving[session] = loop.call_later(_LEAVING_SECONDS, self._drop, session)
        text = "A named sandbox outlasts its clients. To end it, send DELETE with no Mcp-Session-Id header."
        response = _error({}, 405, text)  # the protocol's own answer, which clients take in silence
        response.headers["Allow"] = "GET, POST"
        return response

    def _drop(self, session: Session) -> None:
        del self._leaving[session]
        if session not in self._streams:
            self._manager.spawn(self._manager.end(session))

    async def _begin(self, owner: str, request: Request, message: dict[str, Any], send: Send) -> None:
        try:
            asks = can_ask(types.InitializeRequestParams.model_validate(message.get("params")).capabilities)
        except ValueError:
            raise Refusal("initialize needs protocolVersion, capabilities and clientInfo.") from None
        session = await self._manager.create(owner, _KIND, start=False)  # many only come to list the tools
        session.record.update(asks=asks, version=LATEST_HANDSHAKE_VERSION, unanswered=[])
        link = await self._link(session)
        try:
            await link.transport.handle_request(request.scope, request.receive, send)
        finally:
            if link.connection and link.connection.client_params:
                session.record["version"] = link.connection.protocol_version
            else:
                await self._manager.end(session)

    async def _continue(
        self, session: Session, request: Request, message: dict[str, Any], send: Send
    ) -> Response | None:
        if leaving := self._leaving.pop(session, None):
            leaving.cancel()
        if request.method == "DELETE":
            await self._manager.end(session)
            return Response()
        session.sleeps_at = None
        if session.asleep:  # its client is still there, so it does not expire
            session.last_used = time.time()
        if request.method == "GET":
            await self._watch(session, request, send)
            return None
        if "method" in message and "id" in message:
            send = _only_once(session.record["unanswered"], str(message["id"])[:100], request, send)
        link = await self._link(session)
        await link.transport.handle_request(request.scope, request.receive, send)
        return None

    async def _watch(self, session: Session, request: Request, send: Send) -> None:
        """The stream for the server's own messages. It has none, but its end shows that the client went."""
        if earlier := self._streams.get(session):
            earlier.set()
        self._streams[session] = over = asyncio.Event()
        session.on_end.append(over.set)

        async def pings() -> AsyncIterator[bytes]:
            while not (over.is_set() or self._manager.stopping):
                yield b": ping\r\n\r\n"  # for proxies, and to find a dead connection
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(over.wait(), _PING_SECONDS)

        try:
            headers = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}
            response = StreamingResponse(pings(), headers=headers, media_type="text/event-stream")
            await response(request.scope, request.receive, send)
        finally:
            with contextlib.suppress(ValueError):
                session.on_end.remove(over.set)
            if self._streams.get(session) is over:
                del self._streams[session]
                session.sleeps_at = time.time() + self._manager.caps.idle_seconds * _PATIENCE

    async def _end_streams(self) -> None:
        """Or the server would wait for them when it stops."""
        while not self._manager.stopping:
            await asyncio.sleep(0.25)
        for over in self._streams.values():
            over.set()

    async def _link(self, session: Session) -> _Link:
        if not ((link := self._links.get(session)) and link.is_open):
            self._links[session] = link = _Link(session)
            self._manager.spawn(self._keep(session, link))
        await link.ready.wait()
        return link

    async def _keep(self, session: Session, link: _Link) -> None:
        session.on_end.append(link.close)
        if session.ended:
            link.close()
        try:
            await link.run(self._sdk.app)
        finally:
            with contextlib.suppress(ValueError):
                session.on_end.remove(link.close)
            if self._links.get(session) is link:
                del self._links[session]


def _desk(session: Session) -> Desk:
    if not session.attachment:
        session.attachment = Desk(session.use)
        session.on_end.append(session.attachment.close)
    desk: Desk = session.attachment
    return desk


def _desk_of(context: Context[Any, Any]) -> Desk:
    desk: Desk = context.request_context.request.scope[_DESK]  # type: ignore[union-attr]
    return desk


def _only_once(unanswered: list[str], name: str, request: Request, send: Send) -> Send:
    """A client or a proxy may send a request again when its connection drops. Raises Refusal."""
    if name in unanswered:
        raise Refusal("A request with this id has come before and may have run, so it is not run again.")
    unanswered.append(name)
    del unanswered[:-_MOST_UNANSWERED]

    async def send_and_note(message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and not await request.is_disconnected() and name in unanswered:
            unanswered.remove(name)
        await send(message)

    return send_and_note


def _object_in(body: bytes) -> dict[str, Any]:
    """The SDK says what is wrong with any other body."""
    try:
        message = pydantic_core.from_json(body)
    except ValueError:
        return {}
    return (
        {key: message[key] for key in ("id", "method", "params") if key in message}
        if type(message) is dict
        else {}
    )


def _offer_sessions(message: dict[str, Any], version: str) -> Response:
    text = "This revision has no sessions. Use an earlier one, or name a sandbox: /mcp/NAME."
    data = {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version}
    return _error(message, 400, text, code=types.UNSUPPORTED_PROTOCOL_VERSION, data=data)


def _error(message: dict[str, Any], status: int, text: str, **more: object) -> Response:
    name = message.get("id") if type(message.get("id")) in (int, str) else None
    error = {"code": types.INVALID_REQUEST, "message": text, **more}
    return JSONResponse({"jsonrpc": "2.0", "id": name, "error": error}, status)
