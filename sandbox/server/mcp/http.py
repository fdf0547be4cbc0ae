"""MCP over streamable HTTP: the tools of `sandcell mcp`, and a sandbox for each client's session.

Revision 2026-07-28 has no sessions, so nothing in its requests tells one client from another. It is served
at /mcp/NAME, a named sandbox. Elsewhere the client is offered the earlier revisions, and falls back.

A client sends DELETE with its session's id whenever it closes, and a named sandbox is meant to outlast that.
So only a DELETE that names no session ends one.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import anyio
import pydantic_core
from mcp import types
from mcp.server.connection import Connection
from mcp.server.lowlevel.server import Server
from mcp.server.mcpserver import Context
from mcp.server.runner import serve_connection
from mcp.server.streamable_http import (
    MCP_SESSION_ID_HEADER,
    StreamableHTTPServerTransport,
    check_accept_headers,
)
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher, progress_token_from_params
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Message, Receive, Scope, Send

from ..attachment import SessionAttachment
from ..guard import owner_of
from ..losses import LossReader
from ..manager import Manager
from ..names import MCP, NAMED, check_name
from ..refusals import RequestRefused
from ..session import ServerSession, SessionPhase
from ..workers import in_thread
from .elicitation import can_ask
from .runner import ToolRunner
from .tools import SandboxDescription, server_with_tools

_RUNNER = "sandcell.runner"
_TRANSPORT_SECONDS = 60  # with no request; the next one makes another transport
_PING_SECONDS = 15
_SHARE_OF_IDLE_TIME = 1 / 20  # from the end of a client's stream until its sandbox sleeps
_MAX_UNANSWERED = 64
_MAX_STREAMED = 1024
_LEAVING_SECONDS = 60  # from a refused DELETE until that client's session, which has no sandbox, is dropped


def routes(manager: Manager) -> list[BaseRoute]:
    front = _McpFront(manager)
    manager.lifespans.append(front.running())
    return [Route("/mcp", front), Route("/mcp/", front), Route("/mcp/{name}", front)]


class _SessionTransport:
    """The SDK's transport for one session. It is made from the record, so a session outlasts a restart.

    It answers every request with a stream, or every one with plain JSON. Only a stream can carry a question
    or progress, and JSON is quicker, so a session may have one transport of each kind.
    """

    def __init__(self, session: ServerSession, streams: bool) -> None:
        self._record = session.record
        self.streams = streams
        self.http = StreamableHTTPServerTransport(
            session.id, is_json_response_enabled=not streams, idle_timeout=_TRANSPORT_SECONDS
        )
        self.connection: Connection | None = None
        self.ready = asyncio.Event()
        self._cancel_scope = anyio.CancelScope()

    @property
    def is_open(self) -> bool:
        idle = self.http.idle_scope
        return not (self._cancel_scope.cancel_called or (idle and idle.cancel_called))

    async def run(self, server: Server[Any]) -> None:
        try:
            async with self.http.connect() as streams:
                dispatcher = JSONRPCDispatcher[Any](*streams, inline_methods=frozenset({"initialize"}))
                capabilities: dict[str, Any] = {"elicitation": {}} if self._record["asks"] else {}
                self.connection = Connection.from_envelope(
                    self._record["version"], None, capabilities, outbound=dispatcher
                )
                self.ready.set()
                assert self.http.idle_scope
                with self._cancel_scope, self.http.idle_scope:
                    await serve_connection(server, dispatcher, connection=self.connection, lifespan_state={})
        finally:
            self.close()
            self.ready.set()
            await self.http.terminate()

    def close(self) -> None:
        self._cancel_scope.cancel()


class _McpState(SessionAttachment):
    """What this front keeps in memory for one session."""

    def __init__(self, session: ServerSession) -> None:
        losses = LossReader.of(session, MCP) if session.kind == NAMED else None
        self.runner = ToolRunner(session.use, turn=session.turn, losses=losses)
        self.transports: dict[bool, _SessionTransport] = {}  # by whether each streams
        self.streamed: deque[str] = deque(maxlen=_MAX_STREAMED)  # the latest requests that wanted progress
        self.stream_end: asyncio.Event | None = (
            None  # while the client has a stream open; setting it ends that
        )
        self.leaving: asyncio.TimerHandle | None = None  # ends the session, unless its client comes back

    def close(self) -> None:
        self.runner.close()
        for transport in self.transports.values():
            transport.close()
        if self.stream_end:
            self.stream_end.set()


class _McpFront:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._stream_ends: set[asyncio.Event] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tools = server_with_tools(
            await in_thread(self._manager.factory.inspect, SandboxDescription.of), _runner_of
        )
        tools.streamable_http_app(
            max_request_body_size=self._manager.quotas.request_bytes,
            # The guard checks the Host and the Origin.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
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
        except RequestRefused as refusal:
            response = _error(message, refusal.status, str(refusal))
        if response:
            await response(scope, receive, send)

    async def _serve(self, request: Request, message: dict[str, Any], send: Send) -> Response | None:
        """Serves a request. Returns the response, or None if the SDK has sent it already."""
        owner = owner_of(request.scope)
        named = None
        if (name := request.path_params.get("name")) is not None:
            check_name(name)
            if request.method == "DELETE":
                return await self._delete_named(owner, name, request.headers.get(MCP_SESSION_ID_HEADER))
            named = await self._manager.named(owner, name, start=False)
            request.scope[_RUNNER] = _state_of(named).runner
        version = request.headers.get(MCP_PROTOCOL_VERSION_HEADER, LATEST_HANDSHAKE_VERSION)
        if version not in HANDSHAKE_PROTOCOL_VERSIONS:
            if not named:
                return _offer_sessions(message, version)
            await self._sdk.handle_request(request.scope, request.receive, send)
        elif (session_id := request.headers.get(MCP_SESSION_ID_HEADER)) is not None:
            session = self._manager.get(owner, MCP, session_id)
            request.scope.setdefault(_RUNNER, _state_of(session).runner)
            return await self._continue(session, request, message, send)
        elif request.method == "POST" and message.get("method") == "initialize":
            await self._begin(owner, request, message, send)
        else:
            raise RequestRefused("Begin with an initialize request, and then send its Mcp-Session-Id header.")
        return None

    async def _delete_named(self, owner: str, name: str, session_id: str | None) -> Response:
        if session_id is None:
            await self._manager.end(self._manager.get(owner, NAMED, name))
            return Response()
        session = self._manager.get(owner, MCP, session_id)
        state = _state_of(session)
        if session.phase is SessionPhase.NEW and not state.leaving:
            loop = asyncio.get_running_loop()
            state.leaving = loop.call_later(_LEAVING_SECONDS, self._drop, session, state)
        text = "A named sandbox outlasts its clients. To end it, send DELETE with no Mcp-Session-Id header."
        response = _error({}, 405, text)  # the protocol's own answer, which clients take in silence
        response.headers["Allow"] = "GET, POST"
        return response

    def _drop(self, session: ServerSession, state: _McpState) -> None:
        state.leaving = None
        if not state.stream_end:
            self._manager.spawn(self._manager.end(session))

    async def _begin(self, owner: str, request: Request, message: dict[str, Any], send: Send) -> None:
        try:
            asks = can_ask(types.InitializeRequestParams.model_validate(message.get("params")).capabilities)
        except ValueError:
            raise RequestRefused("initialize needs protocolVersion, capabilities and clientInfo.") from None
        session = await self._manager.create(owner, MCP, start=False)  # many only come to list the tools
        session.record.update(asks=asks, version=LATEST_HANDSHAKE_VERSION, unanswered=[])
        transport = await self._transport_of(session, streams=asks)
        try:
            await transport.http.handle_request(request.scope, request.receive, send)
        finally:
            if transport.connection and transport.connection.client_params:
                session.record["version"] = transport.connection.protocol_version
            else:
                await self._manager.end(session)

    async def _continue(
        self, session: ServerSession, request: Request, message: dict[str, Any], send: Send
    ) -> Response | None:
        state = _state_of(session)
        if state.leaving:
            state.leaving.cancel()
            state.leaving = None
        if request.method == "DELETE":
            await self._manager.end(session)
            return Response()
        state.sleeps_at = None
        if session.is_asleep:  # its client is still there, so it does not expire
            session.last_used = time.time()
        if request.method == "GET":
            await self._stream(state, request, send)
            return None
        if "method" in message and "id" in message:
            send = _only_once(session.record["unanswered"], str(message["id"])[:100], request, send)
        streams = session.record["asks"] or _is_for_a_stream(state, request, message)
        transport = await self._transport_of(session, streams)
        await transport.http.handle_request(request.scope, request.receive, send)
        return None

    async def _stream(self, state: _McpState, request: Request, send: Send) -> None:
        """Serves the stream for the server's own messages. It has none, but its end shows the client left."""
        if state.stream_end:
            state.stream_end.set()
        state.stream_end = over = asyncio.Event()
        self._stream_ends.add(over)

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
            self._stream_ends.discard(over)
            if state.stream_end is over:
                state.stream_end = None
                state.sleeps_at = time.time() + self._manager.quotas.idle_seconds * _SHARE_OF_IDLE_TIME

    async def _end_streams(self) -> None:
        """Ends every stream when the server stops, which would otherwise wait for them."""
        while not self._manager.stopping:
            await asyncio.sleep(0.25)
        for over in self._stream_ends:
            over.set()

    async def _transport_of(self, session: ServerSession, streams: bool) -> _SessionTransport:
        state = _state_of(session)
        transport = state.transports.get(streams)
        if not (transport and transport.is_open):
            transport = state.transports[streams] = _SessionTransport(session, streams)
            self._manager.spawn(self._run_transport(state, transport))
        await transport.ready.wait()
        return transport

    async def _run_transport(self, state: _McpState, transport: _SessionTransport) -> None:
        try:
            await transport.run(self._sdk.app)
        finally:
            if state.transports.get(transport.streams) is transport:
                del state.transports[transport.streams]


def _state_of(session: ServerSession) -> _McpState:
    if isinstance(session.attachment, _McpState):
        return session.attachment
    state = _McpState(session)
    session.attach(state)
    return state


def _runner_of(context: Context[Any, Any]) -> ToolRunner:
    runner: ToolRunner = context.request_context.request.scope[_RUNNER]  # type: ignore[union-attr]
    return runner


def _is_for_a_stream(state: _McpState, request: Request, message: dict[str, Any]) -> bool:
    """Whether a message is a request that wants progress, which it then remembers, or cancels one."""
    if not isinstance(params := message.get("params"), dict):
        return False
    if message.get("method") == "notifications/cancelled":
        return str(params.get("requestId"))[:100] in state.streamed
    if (
        "id" in message
        and progress_token_from_params(params) is not None
        and all(check_accept_headers(request))
    ):
        state.streamed.append(str(message["id"])[:100])
        return True
    return False


def _only_once(unanswered: list[str], name: str, request: Request, send: Send) -> Send:
    """Raises RequestRefused for a request that was sent before and never answered.

    A client or a proxy may repeat one when its connection drops. The returned `send` notes the answer.
    """
    if name in unanswered:
        raise RequestRefused(
            "A request with this id has come before and may have run, so it is not run again."
        )
    unanswered.append(name)
    del unanswered[:-_MAX_UNANSWERED]

    async def send_and_note(message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and not await request.is_disconnected() and name in unanswered:
            unanswered.remove(name)
        await send(message)

    return send_and_note


def _object_in(body: bytes) -> dict[str, Any]:
    """Returns a JSON-RPC message's main fields, or {} for any other body, which the SDK will refuse."""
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
