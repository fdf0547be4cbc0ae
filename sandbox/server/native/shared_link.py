"""The link of one client to a named session, which other clients and other fronts may be using too."""

import asyncio
import contextlib
import secrets
import time
from typing import NamedTuple

from ...backends.remote import protocol
from ...box import Sandbox
from ...errors import SandboxBusy, SandboxError, SessionLost
from ...host.channel import TICK, ChannelClosed
from ...host.pending import PendingNotes
from ...policy import Policy
from ...wire import messages as wire
from ...wire.frames import encode
from .. import records
from ..manager import Manager
from ..session import ServerSession
from ..workers import in_thread
from .exchange import ClientExchange
from .forwarder import CALLS, require_no_loss, runs_beside_calls
from .link import ClientLink

# How long a request waits for its turn. Each is less than what the client waits for a reply.
_CALL_WAIT_SECONDS = 540
_WAIT_SECONDS = 100
_MAX_SHARED_NAMES = 10_000


class LinkId(NamedTuple):
    """What a client calls its link. It also says what the client knew, should the link be gone."""

    name: str
    session_id: str  # differs if the session has been deleted and made again
    loss_id: str  # of the latest loss that the client has been told of
    random: str

    @classmethod
    def parse(cls, text: str | None) -> "LinkId | None":
        parts = (text or "").split("/")
        return cls(*parts) if len(parts) == len(cls._fields) else None

    def __str__(self) -> str:
        return "/".join(self)


class SharedLink(ClientLink):
    """A link whose end leaves the session as it is. It is kept only in memory.

    A request waits for the session's turn. The link keeps that for as long as its client asks it to, so
    that no other client comes between the pieces of a file or of a save.
    """

    def __init__(self, manager: Manager, session: ServerSession, policy: Policy, workspace: str) -> None:
        self._seen_loss = session.last_loss
        loss_id = self._seen_loss.id if self._seen_loss else ""
        self.id = str(LinkId(session.id, session.record["id"], loss_id, secrets.token_hex(16)))
        self._turn: asyncio.Task[bool] | None = None  # takes the session's turn, and is done once it has
        self._keeps_turn = False
        super().__init__(manager, session, policy, workspace, protocol.Outbox())

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def end(self) -> None:
        self._cancel_requests()
        if self._session.shared_attachments.pop(self.id, None):
            self.close()
            self._manager.spawn(self._release_checkpoints())
        self._after_request()

    def _attach(self) -> None:
        self._session.shared_attachments[self.id] = self

    def _end_for_good(self) -> None:
        self.end()

    def _accept(self, message: wire.Message, size: int) -> bool:
        if isinstance(message, protocol.KeepTurn):
            self._keeps_turn = message.keeps
            self._after_request()
        elif not super()._accept(message, size):
            # The next server will not have this link. A client repeats other requests unasked.
            if isinstance(message, CALLS):
                self._post(encode(protocol.NeverRan(id=message.id)))
            elif isinstance(message, protocol.Flush) and message.is_closing:  # every session is being saved
                self._post(encode(wire.Done(id=message.id)))
        return True

    async def _serve(self, exchange: ClientExchange) -> None:
        request = exchange.request
        is_call = isinstance(request, CALLS)
        is_in_order = not runs_beside_calls(request)
        if isinstance(request, protocol.Flush) and request.is_closing and self._session.turn.locked():
            return self._post(exchange.frame_of(wire.Done()))  # the changes are saved behind the other's call
        if is_in_order or isinstance(request, wire.ReadFile):
            await self._await_turn(exchange, _CALL_WAIT_SECONDS if is_call else _WAIT_SECONDS)
        if self._is_closed:
            return
        if is_in_order and exchange.cancelled.is_set() and not (self._turn and self._turn.done()):
            stop = wire.Stop(cause="interrupted")
            ended = wire.CallEnded(stop=stop) if is_call else wire.HelperEnded(finished=None, stop=stop)
            return self._post(exchange.frame_of(ended))
        if is_in_order and self._seen_loss is not self._session.last_loss:  # another client was told first
            if is_call:
                self._post(exchange.frame_of(protocol.NeverRan()))
            raise ChannelClosed("it came back without some changes")
        if isinstance(request, protocol.Flush):
            await self._flush(exchange, request)
        else:
            await super()._serve(exchange)
        if is_in_order:
            self._seen_loss = self._session.last_loss

    async def _await_turn(self, exchange: ClientExchange, seconds: float) -> None:
        """Returns with the turn, or once there is no need for it. Raises SandboxBusy."""
        turn = self._turn = self._turn or asyncio.create_task(self._session.turn.acquire())
        is_read = isinstance(exchange.request, wire.ReadFile)
        has_waited = not turn.done() and self._session.turn.locked()
        deadline = time.monotonic() + seconds
        while not turn.done():
            if exchange.cancelled.is_set() or (is_read and self._session.is_running_a_call):
                return
            if time.monotonic() > deadline:
                raise SandboxBusy(f"Other clients have had the session for {seconds} s, so nothing was done.")
            await asyncio.wait([turn], timeout=TICK)
        if has_waited and isinstance(exchange.request, CALLS):
            self._post(exchange.frame_of(protocol.Began()))

    def _after_request(self) -> None:
        if self._exchanges:
            return
        if (turn := self._turn) and (self._is_closed or self._is_given_up or not self._keeps_turn):
            self._turn = None
            if not turn.cancel():
                self._session.turn.release()
        if self._is_given_up and not self._is_closed:
            # A client that has only been cut off may come back for a while, unless that would cost much.
            seconds = self._manager.quotas.idle_seconds if self._outbox.size <= records.SMALL else 0
            self._grace_timer = self._loop.call_later(seconds, self.end)

    async def _flush(self, exchange: ClientExchange, request: protocol.Flush) -> None:
        is_alone = all(each is self for each in links_of(self._session))

        def flush(box: Sandbox) -> None:
            guest = box.core.connection
            with guest.turn():
                require_no_loss(guest, exchange)
                try:
                    box.flush()
                except SessionLost as error:
                    raise ChannelClosed(str(error)) from None
                if (noted := request.untold) and is_alone:
                    guest.pending.add(
                        PendingNotes("some" if noted.is_loss else "none", noted.printable_notes())
                    )

        async with self._session.use() as box:
            await in_thread(flush, box)
            if request.shared:  # only now, so that no stamp stands for files that a kill has lost
                stamps = self._session.record.get("shared", {})
                stamps = stamps | {name[:255]: stamp[:16] for name, stamp in request.shared.items()}
                self._session.record["shared"] = dict(list(stamps.items())[-_MAX_SHARED_NAMES:])
                await self._session.store_record()
        self._post(exchange.frame_of(wire.Done()))

    async def _release_checkpoints(self) -> None:
        with contextlib.suppress(SandboxError, OSError):
            if self._forwarder.has_checkpoints:
                async with self._session.turn, self._session.use() as box:
                    await in_thread(self._forwarder.release_checkpoints, box)


def links_of(session: ServerSession) -> list[SharedLink]:
    """Returns the links to a named session, oldest first."""
    return [each for each in session.shared_attachments.values() if isinstance(each, SharedLink)]
