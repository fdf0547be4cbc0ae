"""The server's end of the link to one client. backends/remote/link.py is the other end."""

import asyncio
import base64
import contextlib
import dataclasses
import logging
import time
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ...backends.remote import failures, protocol
from ...errors import SandboxError
from ...host.channel import ChannelClosed
from ...policy import Policy
from ...wire import messages as wire
from ...wire.frames import FrameError, encode
from ..attachment import SessionAttachment
from ..manager import Manager
from ..refusals import RequestRefused, TooMany
from ..session import ServerSession
from ..workers import in_thread
from .exchange import ClientExchange
from .forwarder import RequestForwarder, runs_beside_calls
from .streams import StreamRelay

_GRACE_SECONDS = 20  # for which a call runs on, and the session stays awake, after its client has gone
_MAX_UNCONFIRMED = 16 << 20  # bytes of replies, past which no request is begun
_CONFIRM_SECONDS = 60
# A transfer sends this much without waiting for replies, and still counts as one call.
_PIECES_AHEAD = 16
_BYTES_AHEAD = 64 << 20
_RESTARTING = 1012  # a WebSocket's closing code
_log = logging.getLogger("sandcell")


class ClientLink(SessionAttachment):
    """Takes each of a client's requests once, and keeps each reply until the client has confirmed it.

    A link outlasts the WebSocket connections that carry it. Use it only on the event loop.
    """

    def __init__(
        self,
        manager: Manager,
        session: ServerSession,
        policy: Policy,
        workspace: str,
        outbox: protocol.Outbox,
    ) -> None:
        self._manager = manager
        self._session = session
        self._policy = policy
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._workspace = workspace
        self._exchanges: list[ClientExchange] = []
        self._streams = StreamRelay(session, self._post)
        self._forwarder = RequestForwarder(
            policy, manager.policy, manager.limits.timeout, workspace, self._streams.ask_client
        )
        # A request holds one of these two, never both, and takes it before the session's lock.
        self._in_order = asyncio.Lock()
        self._beside_calls = asyncio.Lock()
        self._connection: object | None = None  # stands for the one that carries the link
        self._changed = asyncio.Event()  # there is more to send, or the connection is to close
        self._grace_timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._is_given_up = False  # the client has been away for longer than the grace period
        self._attach()
        self._start_grace_period()  # until it is seen to be there

    @classmethod
    def from_record(cls, manager: Manager, session: ServerSession) -> "ClientLink | None":
        """Gives the link as the store has it, or None if its counts of frames are not known."""
        record = session.record
        if session.is_record_stale or not record:
            return None
        frames = map(base64.b64decode, record["unconfirmed"])
        outbox = protocol.Outbox(record["received"], record["confirmed"], frames)
        return cls(manager, session, Policy(**record["policy"]), record["workspace"], outbox)

    @property
    def keeps_awake(self) -> bool:
        """Whether a connected client holds checkpoints or streams, which cannot be stored."""
        return self._connection is not None and (self._forwarder.has_checkpoints or self._streams.has_streams)

    def make_record(self) -> dict[str, Any]:
        self._streams.give_up()
        return {
            "policy": dataclasses.asdict(self._policy),
            "workspace": self._workspace,
            "received": self._outbox.received,
            "confirmed": self._outbox.confirmed,
            "unconfirmed": [base64.b64encode(frame).decode() for frame in self._outbox.frames],
        }

    def close(self) -> None:
        self._streams.give_up()
        self._is_closed = True
        self._changed.set()
        if self._connection is None:  # a connection first sends what is left
            self._switch_to(None)

    def resume(self, theirs: int) -> int:
        """Drops any older connection, and gives how many frames have come. Raises FrameError."""
        self._outbox.resume(theirs)
        self._switch_to(None)
        return self._outbox.received

    def end(self) -> None:
        """Ends the link, and leaves the session for its client to open again."""
        self._cancel_requests()
        if self._session.attachment is self:
            self._session.detach()

    async def carry(self, websocket: WebSocket, greeting: bytes) -> None:
        """Carries the link until this connection breaks, another takes its place, or the session ends."""
        self._switch_to(websocket)
        reading = asyncio.create_task(self._read(websocket))
        writing = asyncio.create_task(self._write(websocket, greeting))
        try:
            done, _ = await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            reading.cancel()
            writing.cancel()
            if self._connection is websocket:
                self._switch_to(None)

    def _attach(self) -> None:
        self._session.attach(self)
        self._session.record.clear()  # it is this link's to make, and may hold a second copy of every frame

    def _switch_to(self, connection: object | None) -> None:
        self._changed.set()
        self._connection = connection
        self._changed = asyncio.Event()
        if self._grace_timer:
            self._grace_timer.cancel()
        self._grace_timer = None
        self._is_given_up = False
        self.deserted_at = None
        if not connection and self._is_closed:
            self._outbox = protocol.Outbox()  # or its frames would wait for the collector of cycles
        elif not connection:
            self._start_grace_period()

    def _start_grace_period(self) -> None:
        def give_up() -> None:
            self._is_given_up = True
            self._streams.give_up()
            self._cancel_requests()
            self._after_request()

        self._grace_timer = self._loop.call_later(
            min(_GRACE_SECONDS, self._manager.quotas.idle_seconds), give_up
        )

    def _after_request(self) -> None:
        """Lets the session sleep once the client is given up and the last reply is in the outbox."""
        if self._is_given_up and not self._exchanges:
            self.deserted_at = time.monotonic()

    def _cancel_requests(self) -> None:
        for exchange in self._exchanges:
            exchange.cancel()

    def _end_for_good(self) -> None:
        """Ends the link, and the session with it."""
        self._cancel_requests()
        self._manager.spawn(self._manager.end(self._session))

    async def _write(self, websocket: WebSocket, greeting: bytes) -> None:
        changed = self._changed
        # Starlette raises RuntimeError for a send after the other end has closed.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await websocket.send_bytes(greeting)
            while self._connection is websocket:
                if message := self._outbox.next_message():
                    await websocket.send_bytes(message)
                elif self._is_closed:
                    code = _RESTARTING if self._manager.stopping else protocol.ENDED
                    return await websocket.close(code, str(self._outbox.received))
                else:
                    await changed.wait()
                    changed.clear()

    async def _read(self, websocket: WebSocket) -> None:
        while (event := await websocket.receive())["type"] == "websocket.receive":
            if self._connection is not websocket:
                return
            if self._session.has_ended or self._is_closed:
                continue
            try:
                if not self._take(event.pop("bytes", None) or b""):
                    return
            except FrameError as error:
                _log.warning(
                    "Ending a session of %s, whose client broke the wire: %s", self._session.owner, error
                )
                self._end_for_good()

    def _take(self, data: bytes) -> bool:
        """Handles one message. Returns False if it is left for the client to send to the next server."""
        if not (frame := self._outbox.frame_in(data)):
            return True
        if not self._accept(protocol.decode(frame), len(frame)):
            return False
        self._outbox.received += 1
        return True

    def _accept(self, message: wire.Message, size: int) -> bool:
        """Acts on a message, unless it is a request and the server is stopping."""
        match message:
            case protocol.End():
                self._end_for_good()
            case wire.Interrupt():
                for exchange in self._exchanges:
                    if exchange.id == message.id:
                        exchange.cancel()
            case wire.HostAnswer() | wire.PauseClock() | wire.ResumeClock():
                for exchange in self._exchanges:
                    exchange.receive(message)
            case _ if self._manager.stopping:
                return False
            case wire.StreamMessage():
                self._require_a_reader()
                self._streams.hear(message)
            case _:
                self._begin(ClientExchange(message, size, self._post_from_thread))
        return True

    def _begin(self, exchange: ClientExchange) -> None:
        try:
            spare = 0 if isinstance(exchange.request, wire.CallRequest) else _PIECES_AHEAD
            self._session.check_room(len(self._exchanges) + 1 - spare)
            waiting_bytes = sum(each.size for each in self._exchanges)
            if waiting_bytes > max(self._manager.quotas.request_bytes, _BYTES_AHEAD):
                raise TooMany("This session's waiting calls are too large together (--request-mb).")
        except RequestRefused as refusal:
            self._require_a_reader()
            self._manager.metrics.count_refusal(self._session.owner, refusal)
            return self._post(encode(failures.unserved(exchange.id, refusal)))
        self._exchanges.append(exchange)
        self._manager.spawn(self._run(exchange))

    def _require_a_reader(self) -> None:
        """Raises FrameError if the client goes on asking while it confirms nothing that it is sent."""
        if self._outbox.size > 8 * _MAX_UNCONFIRMED or len(self._outbox.frames) > 50_000:
            raise FrameError("it reads no replies")

    async def _run(self, exchange: ClientExchange) -> None:
        try:
            async with self._beside_calls if runs_beside_calls(exchange.request) else self._in_order:
                await self._await_confirmation(exchange)
                if not self._is_closed:
                    await self._serve(exchange)
        except SandboxError as error:
            if not self._session.has_ended:
                self._post(encode(failures.unserved(exchange.id, error)))
        except ChannelClosed:
            self.end()  # the client opens it again, as after any guest's death
        except Exception as error:
            _log.error("Ending a session of %s: %r", self._session.owner, error)
            self._end_for_good()
        finally:
            self._exchanges.remove(exchange)
            self._after_request()

    async def _serve(self, exchange: ClientExchange) -> None:
        async with self._session.use() as box:
            self._post(await in_thread(self._forwarder.serve, box, exchange))

    async def _await_confirmation(self, exchange: ClientExchange) -> None:
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while self._outbox.size > _MAX_UNCONFIRMED:
            if exchange.cancelled.is_set() or time.monotonic() > deadline:
                raise TooMany("The client has not read the earlier replies.")
            await asyncio.sleep(0.005)

    def _post(self, frame: bytes) -> None:
        self._outbox.add(frame)
        self._changed.set()

    def _post_from_thread(self, frame: bytes) -> None:
        self._loop.call_soon_threadsafe(self._post, frame)
