"""The server's end of a client's line: a request is taken once, and a reply kept until it has arrived."""

import asyncio
import base64
import contextlib
import dataclasses
import logging
import time
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ...backends.remote import protocol
from ...errors import SandboxError
from ...host.channel import ChannelClosed
from ...policy import Policy
from ...wire import messages as wire
from ...wire.frames import FrameError, encode
from ..manager import Manager
from ..refusals import Refusal, TooMany
from ..session import Session
from .errand import Errand
from .relay import Relay, is_prompt

_GRACE_SECONDS = 20  # for which a call runs on, and the session stays awake, after its client has gone
_MOST_UNCONFIRMED = 16 << 20  # bytes of replies, past which no request is begun
_CONFIRM_SECONDS = 60
_PIECES_AHEAD, _BYTES_AHEAD = 16, 64 << 20  # a transfer sends so much unasked, and is still one call
_RESTARTING = 1012  # a WebSocket's closing code
_log = logging.getLogger("sandcell")


class Line:
    """The session's attachment. Use it on the event loop."""

    def __init__(
        self, manager: Manager, session: Session, policy: Policy, workspace: str, outbox: protocol.Outbox
    ) -> None:
        self._manager, self._session, self._policy, self._outbox = manager, session, policy, outbox
        self._loop = asyncio.get_running_loop()
        self._workspace = workspace
        self._relay = Relay(policy, manager.policy, manager.limits.timeout, workspace)
        self._errands: list[Errand] = []
        self._in_order, self._looking = asyncio.Lock(), asyncio.Lock()
        self._connection: object | None = None  # stands for the one that carries the line
        self._changed = asyncio.Event()  # there is more to send, or the connection is to close
        self._farewell: asyncio.TimerHandle | None = None
        self._is_over = self._is_given_up = False
        session.attachment, session.make_record = self, self._record
        session.was_killed = False
        session.record.clear()  # it is this line's to make, and may hold a second copy of every frame
        session.on_end.append(self._ended)
        self._lost_client()  # until it is seen to be there

    @classmethod
    def from_record(cls, manager: Manager, session: Session) -> "Line | None":
        """Gives the line as the store has it, or None if its counts of frames are not known."""
        record = session.record
        if session.was_killed or not record:
            return None
        frames = map(base64.b64decode, record["unconfirmed"])
        outbox = protocol.Outbox(record["received"], record["confirmed"], frames)
        notes = record.get("notes", [])
        line = cls(manager, session, Policy(**record["policy"]), record["workspace"], outbox)
        line._relay.notes = notes
        return line

    def resume(self, theirs: int) -> int:
        """Drops any older connection, and gives how many frames have come. Raises FrameError."""
        self._outbox.resume(theirs)
        self._switch_to(None)
        return self._outbox.received

    def end(self) -> None:
        """Ends the line, and leaves the session for its client to open again."""
        for errand in self._errands:
            errand.cancel()
        if self._session.attachment is self:
            self._session.detach()
            self._session.stays_awake, self._session.deserted_at = False, None

    async def carry(self, websocket: WebSocket, greeting: bytes) -> None:
        """Until this connection breaks, another takes its place, or the session ends."""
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

    def _switch_to(self, connection: object | None) -> None:
        self._changed.set()
        self._connection, self._changed = connection, asyncio.Event()
        if self._farewell:
            self._farewell.cancel()
        self._farewell, self._is_given_up = None, False
        if not self._is_over:
            self._session.deserted_at = None
            self._keep_awake_for_marks()
        if not connection and self._is_over:
            self._outbox = protocol.Outbox()  # or its frames would wait for the collector of cycles
        elif not connection:
            self._lost_client()

    def _keep_awake_for_marks(self) -> None:
        """They are processes, which no store can hold."""
        if not self._is_over:
            self._session.stays_awake = self._connection is not None and self._relay.has_marks

    def _lost_client(self) -> None:
        def give_up() -> None:
            self._is_given_up = True
            for errand in self._errands:
                errand.cancel()
            self._leave_if_deserted()

        self._farewell = self._loop.call_later(min(_GRACE_SECONDS, self._manager.caps.idle_seconds), give_up)

    def _leave_if_deserted(self) -> None:
        """Not before the last reply is in the outbox, which the store then keeps in place of this line."""
        if self._is_given_up and not (self._errands or self._is_over):
            self._session.deserted_at = time.monotonic()

    def _ended(self) -> None:
        self._is_over = True
        self._changed.set()
        if self._connection is None:  # a connection first sends what is left
            self._switch_to(None)

    def _end(self) -> None:
        for errand in self._errands:
            errand.cancel()
        self._manager.spawn(self._manager.end(self._session))

    def _record(self) -> dict[str, Any]:
        return {
            "policy": dataclasses.asdict(self._policy),
            "workspace": self._workspace,
            "notes": list(self._relay.notes),
            "received": self._outbox.received,
            "confirmed": self._outbox.confirmed,
            "unconfirmed": [base64.b64encode(frame).decode() for frame in self._outbox.frames],
        }

    async def _write(self, websocket: WebSocket, greeting: bytes) -> None:
        changed = self._changed
        # Starlette raises RuntimeError for a send after the other end has closed.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await websocket.send_bytes(greeting)
            while self._connection is websocket:
                if message := self._outbox.next_message():
                    await websocket.send_bytes(message)
                elif self._is_over:
                    return await websocket.close(_RESTARTING if self._manager.stopping else protocol.ENDED)
                else:
                    await changed.wait()
                    changed.clear()

    async def _read(self, websocket: WebSocket) -> None:
        while (event := await websocket.receive())["type"] == "websocket.receive":
            if self._connection is not websocket:
                return
            try:
                if not (self._session.ended or self._is_over) and not self._take(
                    event.pop("bytes", None) or b""
                ):
                    return
            except FrameError as error:
                _log.warning(
                    "Ending a session of %s, whose client broke the wire: %s", self._session.owner, error
                )
                self._end()

    def _take(self, data: bytes) -> bool:
        """False if it was not taken, so that the client brings it again to the server that comes next."""
        if not (frame := self._outbox.frame_in(data)):
            return True
        match message := protocol.decode(frame):
            case protocol.End():
                self._end()
            case wire.Interrupt():
                for errand in self._errands:
                    if errand.id == message.id:
                        errand.cancel()
            case wire.HostAnswer() | wire.PauseClock() | wire.ResumeClock():
                for errand in self._errands:
                    errand.hear(message)
            case _ if self._manager.stopping:
                return False
            case _:
                self._begin(Errand(message, len(frame), self._post_from_thread))
        self._outbox.received += 1
        return True

    def _begin(self, errand: Errand) -> None:
        try:
            spare = 0 if isinstance(errand.request, wire.CallRequest) else _PIECES_AHEAD
            self._session.check_room(len(self._errands) + 1 - spare)
            if sum(each.size for each in self._errands) > max(self._manager.caps.request_bytes, _BYTES_AHEAD):
                raise TooMany("This session's waiting calls are too large together (--request-mb).")
        except Refusal as refusal:
            if self._outbox.size > 8 * _MOST_UNCONFIRMED or len(self._outbox.frames) > 50_000:
                raise FrameError("it reads no replies") from None
            self._manager.metrics.count_refusal(self._session.owner, refusal)
            return self._post(encode(wire.Unserved(id=errand.id, reason=str(refusal))))
        self._errands.append(errand)
        self._manager.spawn(self._run(errand))

    async def _run(self, errand: Errand) -> None:
        try:
            async with self._looking if is_prompt(errand.request) else self._in_order:
                await self._await_confirmation(errand)
                if self._is_over:
                    return
                async with self._session.use() as box:
                    reply = await self._loop.run_in_executor(None, self._relay.serve, box, errand)
                    self._post(reply)
            self._keep_awake_for_marks()
        except SandboxError as error:
            if not self._session.ended:
                self._post(encode(wire.Unserved(id=errand.id, reason=str(error))))
        except ChannelClosed:
            self.end()  # the client opens it again, as after any guest's death
        except Exception as error:
            _log.error("Ending a session of %s: %r", self._session.owner, error)
            self._end()
        finally:
            self._errands.remove(errand)
            self._leave_if_deserted()

    async def _await_confirmation(self, errand: Errand) -> None:
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while self._outbox.size > _MOST_UNCONFIRMED:
            if errand.cancelled.is_set() or time.monotonic() > deadline:
                raise TooMany("The client has not read the earlier replies.")
            await asyncio.sleep(0.005)

    def _post(self, frame: bytes) -> None:
        self._outbox.add(frame)
        self._changed.set()

    def _post_from_thread(self, frame: bytes) -> None:
        self._loop.call_soon_threadsafe(self._post, frame)
