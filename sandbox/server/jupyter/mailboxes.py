"""What a kernel has said and a client has not yet read. Nobody ever waits for a reader."""

import asyncio
import json
from collections import deque

from .messages import KernelMessage

_MAX_OUTPUT = 12 << 20  # unread; past it output is left out, so that replies and statuses still fit
_MAX_UNREAD = 16 << 20
_OUTPUTS = {"stream", "display_data", "execute_result", "execute_input"}
_LEFT_OUT = json.dumps(
    {"name": "stderr", "text": "[sandcell] Output is left out here, as too much was waiting to be read.\n"}
)
_MAX_AWAY = 4
_AWAY_SECONDS = 600
MAX_CONNECTIONS = 16  # to one kernel


class Mailbox:
    """Holds one client's unread messages. It outlasts a connection, so the next gets what that missed."""

    def __init__(self, name: str) -> None:
        self.name = name  # the client's `session_id`, if it gave one
        self.unanswered = 0
        self.ending: str | None = None  # why nothing more will come
        self.evicted = asyncio.Event()  # the present connection must go at once
        self._unread: deque[KernelMessage] = deque()
        self._size = 0
        self._told_of: str | None = None
        self._news = asyncio.Event()

    @property
    def is_owed(self) -> bool:
        return bool(self._unread or self.unanswered)

    def put(self, message: KernelMessage) -> None:
        if self.ending:
            return
        if self._size + message.size > _MAX_OUTPUT and message.kind in _OUTPUTS:
            if message.parent == self._told_of:
                return
            self._told_of = message.parent
            message = message._replace(content=_LEFT_OUT).renamed("stream")
        if self._size + message.size > _MAX_UNREAD:
            self._unread.clear()
            self.end("Too many messages were left unread.")
            return self.evicted.set()
        self._unread.append(message)
        self._size += message.size
        self._news.set()

    def put_again(self, messages: list[KernelMessage]) -> None:
        """Queues messages once more, without doubling those that are still unread."""
        names = {message.id for message in messages}
        others = [message for message in self._unread if message.id not in names]
        self._unread.clear()
        self._size = 0
        for message in (*others, *messages):
            self.put(message)

    async def peek(self) -> KernelMessage | None:
        """Waits for the next message, which stays queued until it is `sent`. Returns None after the last."""
        while not (self._unread or self.ending):
            self._news.clear()
            await self._news.wait()
        return self._unread[0] if self._unread else None

    def sent(self, message: KernelMessage) -> None:
        if self._unread and self._unread[0] is message:
            self._size -= self._unread.popleft().size

    def end(self, reason: str) -> None:
        self.ending = reason
        self._news.set()


class Mailboxes:
    def __init__(self) -> None:
        self.connected: list[Mailbox] = []
        self._away: dict[Mailbox, asyncio.TimerHandle] = {}

    def publish(self, message: KernelMessage) -> None:
        for mailbox in (*self.connected, *self._away):
            mailbox.put(message)

    def connect(self, name: str) -> Mailbox | None:
        """Returns a client's mailbox, or None if too many are connected. Its old connection is dropped."""
        if name and (mailbox := next((each for each in self.connected if each.name == name), None)):
            mailbox.evicted.set()
            self.disconnect(mailbox)
        if len(self.connected) >= MAX_CONNECTIONS:
            return None
        if mailbox := next((each for each in self._away if each.name == name and not each.ending), None):
            self._away.pop(mailbox).cancel()
            mailbox.evicted = asyncio.Event()
        self.connected.append(mailbox := mailbox or Mailbox(name))
        return mailbox

    def disconnect(self, mailbox: Mailbox) -> None:
        self.connected.remove(mailbox)
        if mailbox.is_owed and not mailbox.ending:
            self._away[mailbox] = asyncio.get_running_loop().call_later(_AWAY_SECONDS, self._forget, mailbox)
        if len(self._away) > _MAX_AWAY:
            self._forget(next(iter(self._away)))

    def close(self, reason: str) -> None:
        for mailbox in self.connected:
            mailbox.end(reason)
        for mailbox in list(self._away):
            self._forget(mailbox)

    def _forget(self, mailbox: Mailbox) -> None:
        self._away.pop(mailbox).cancel()
        mailbox.end("The client stayed away.")
