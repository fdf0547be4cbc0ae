"""The client's side of `Sandbox(url=, name=)`: a named session that a server keeps, and others may share."""

import contextlib
import time

from ..backends.remote import protocol
from ..backends.remote.link import delete_session
from ..core import Core
from ..errors import SandboxError, ServerError, SessionLost, UsageError
from ..host.channel import ChannelClosed
from ..host.pending import PendingNotes
from ..host.sharing import Share
from ..wire import messages as wire
from . import named

_CLOSING_SECONDS = 600  # the server keeps a shorter deadline for the save itself


class SessionAtServer:
    """Does through the server what `NamedSession` does through a store."""

    def __init__(self, core: Core) -> None:
        assert core.server and core.server.name
        if not (facts := core.server.named):
            raise ServerError(f"{core.server.address.url} keeps no named sessions.")
        self._core = core
        self._connection = core.connection
        self._address = core.server.address
        self.name = core.server.name
        self.id = facts.id[:32]
        self.had_a_state = not facts.is_new
        self._stamps = dict(facts.shared)
        self._unsaved_stamps: dict[str, str] = {}
        self._flushed_revision = self._connection.revision
        self._flushed_restarts = self._connection.restarts
        if isinstance(ready := self._connection.channel.ready, protocol.Reopened):
            loss = ready.noted.is_loss
            self._connection.pending.add(
                PendingNotes("some" if loss else "none", ready.noted.printable_notes())
            )
        core.files.on_shared.append(lambda share: self._unsaved_stamps.update(named.stamps_of(share)))

    def taken(self) -> SandboxError:
        return UsageError(f"There is a session named {self.name!r} already. Delete it first.")

    def share(self, share: Share) -> None:
        """Copies in those of the files that the session has never had."""
        files = self._core.files
        if not share.items:
            files.copy_in(share)
            return
        with self._connection.turn():
            self._connection.ask_retrying(wire.Ping(), wire.Done)  # from here on, no other client gets in
            self._unsaved_stamps |= named.narrow(share, files.sizes(), self._stamps, self._connection)
            files.copy_in(share)
            if self._unsaved_stamps:
                self.flush()

    def flush(self) -> None:
        """Has the server store every change so far. Raises SandboxError if that fails, or if one is lost."""
        connection = self._connection
        with connection.turn():
            connection.retrying(lambda: connection.ask(self._flush_request(), wire.Done))
            self._unsaved_stamps.clear()
            self._flushed_revision = connection.revision
            has_restarted = connection.restarts != self._flushed_restarts
            self._flushed_restarts = connection.restarts
            if has_restarted and connection.pending.loss != "none":
                raise SessionLost(" ".join(connection.pending.in_words()))

    def save_before_closing(self) -> None:
        """Stops this client's call, and has its changes stored. Raises SaveFailed.

        It never opens the session again, as that would bring back one that another client has deleted.
        """
        connection = self._connection
        if connection.closed:
            return
        with connection.closing():
            if connection.revision == self._flushed_revision and not connection.pending:
                return
            request = self._flush_request()
            request.is_closing = True
            if pending := connection.pending:
                request.untold = protocol.Noted(notes=pending.in_words(), is_loss=pending.loss != "none")
            channel = connection.channel
            deadline = time.monotonic() + _CLOSING_SECONDS
            # A server that is out of reach saves by itself, or tells the next client what it has lost.
            with contextlib.suppress(ChannelClosed, ServerError), channel.expecting(request):
                channel.send(request)
                channel.await_reply(request.id, lambda: deadline)

    def delete(self) -> None:
        """Ends the session for all its clients. Raises ServerError."""
        delete_session(self._address, self.name)

    def _flush_request(self) -> protocol.Flush:
        is_current = self._connection.restarts == self._flushed_restarts  # or the files may be lost
        return protocol.Flush(shared=dict(self._unsaved_stamps) if is_current else {})
