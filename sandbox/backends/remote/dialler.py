"""Connects to a server, and greets it."""

import contextlib
import json
import logging

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ... import forks
from ...errors import ServerError, ServerUnavailable
from ...text import printable
from ...wire import messages as wire
from ...wire.frames import MAX_FRAME, FrameError, encode
from . import failures, protocol
from .address import Address

CONNECT_SECONDS = 10
_REQUEST_SECONDS = 120
# Outside the tree of loggers, since at the debug level the library logs each header, and so the token.
_silent_logger = logging.Logger("websockets", logging.CRITICAL + 1)


class Dialler:
    """Holds at most one WebSocket to a server."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection: ClientConnection | None = None
        self._open_connection = contextlib.ExitStack()

    def ask_once(self, request: wire.Message) -> None:
        """Sends a request that needs no session, on a connection of its own. Raises SandboxError."""
        answer = self._greet(request, _REQUEST_SECONDS)
        self._hang_up()
        if not isinstance(answer, wire.Done):
            raise failures.class_in(answer)(self._refusal(answer))

    def _hang_up(self) -> None:
        self._connection = None
        self._open_connection.close()

    def _greet(self, request: wire.Message, seconds: float) -> wire.Message:
        """Makes a new connection. Raises SandboxError."""
        address = self._address
        try:
            with forks.postponed():
                self._connection = connection = self._open_connection.enter_context(self._dial())
                forks.keep_from_children(connection.socket)
            connection.send(encode(request))
            return protocol.decode(connection.recv(seconds))
        except InvalidStatus as error:
            status = error.response.status_code
            why = _message_in(error.response.body)
            kind = ServerError if status in (400, 401, 403) else ServerUnavailable
            raise kind(f"{address.url} answered {status}. {self._shown(why)}") from None
        except (OSError, WebSocketException, FrameError) as error:
            self._hang_up()
            why = getattr(error, "strerror", None) or str(error) or "no answer"
            raise ServerUnavailable(
                f"Cannot reach a Sandcell server at {address.url}: {self._shown(why)}."
            ) from None
        except BaseException:
            self._hang_up()
            raise

    def _dial(self) -> contextlib.AbstractContextManager[ClientConnection]:
        address = self._address
        return connect(
            "ws" + address.url[len("http") :] + protocol.PATH,
            additional_headers={"Authorization": f"Bearer {address.token}"},
            # Without TLS a proxy would see the token, and its loopback is not ours.
            proxy=True if address.is_secure and not address.is_loopback else None,
            compression=None,
            open_timeout=CONNECT_SECONDS,
            close_timeout=1,
            max_size=MAX_FRAME + 1024,
            max_queue=None,  # a full queue would leave pings unanswered while a person is asked
            logger=_silent_logger,
        )

    def _refusal(self, answer: wire.Message) -> str:
        reason = answer.reason if isinstance(answer, protocol.Rejected) else "Its answer makes no sense."
        return f"{self._address.url} refused. {self._shown(reason)}"

    def _shown(self, text: str) -> str:
        """Makes an answer safe to show. It may echo the request, so the token is taken out."""
        return printable(text.replace(f"Bearer {self._address.token}", "...")[:1000])


def _message_in(body: bytes | bytearray) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"message": str(message), "reason": str()}:
                return message
    return "Is that the address of a Sandcell server?"
