"""Makes a session behave as a Jupyter kernel."""

import asyncio
import functools
import hashlib
import logging
from collections import deque
from dataclasses import dataclass, field

from ...errors import SandboxError
from ..attachment import SessionAttachment
from ..manager import Manager
from ..refusals import RequestRefused, TooMany
from ..session import ServerSession
from ..workers import in_thread
from . import introspection
from .cells import NotebookCell, failure
from .links import FileLinks
from .mailboxes import Mailbox, Mailboxes
from .messages import JsonObject, KernelMessage, KernelRequest, MessageWriter
from .output import OutputBatcher

_MAX_CELLS_REMEMBERED = 256  # cells, so that one which is sent again does not run again
_MAX_REPLAYED = 256 << 10  # of the last cell's messages
# Requests already on their way when a cell fails must be aborted with the rest, as after "Run all".
_STRAGGLERS_SECONDS = 0.03
_log = logging.getLogger("sandcell")


@dataclass
class _QueuedRequest:
    request: KernelRequest
    mailbox: Mailbox
    key: str = ""  # identifies a cell when it is sent again; empty for any other request
    transcript: list[KernelMessage] = field(default_factory=list)
    size: int = 0  # of all its messages, kept or not


class Kernel(SessionAttachment):
    """Answers a session's requests in order, and publishes their output to its clients.

    Use it only on the event loop. `info` is the content of its kernel_info_reply.
    """

    def __init__(
        self, manager: Manager, session: ServerSession, info: JsonObject, links: FileLinks | None
    ) -> None:
        self._manager = manager
        self.session = session
        self._info = info
        self._links = links
        self.mailboxes = Mailboxes()
        self._writer = MessageWriter()
        self._waiting: deque[_QueuedRequest] = deque()
        self._running: _QueuedRequest | None = None
        self._last: _QueuedRequest | None = None
        self._cell: NotebookCell | None = None
        self._turn = asyncio.Lock()  # held by a request or a restart, and taken before the session's lock
        self.is_busy = False
        self._overflowed = False
        self._record = session.record
        self._record.setdefault("count", 0)
        self._record.setdefault("untold", [])
        self._record.setdefault("seen", {})  # for each recent cell, the connection that brought it
        session.attach(self)

    def receive(self, request: KernelRequest, mailbox: Mailbox, connection: str) -> None:
        queued = _QueuedRequest(request, mailbox)
        mailbox.unanswered += 1
        if request.kind != "execute_request" and (
            request.channel == "control" or request.kind in ("interrupt_request", "shutdown_request")
        ):
            return self._answer(queued, self._reply_without_sandbox(queued))
        if request.kind == "execute_request":
            code = _plain(request.content.get("code"))
            queued.key = hashlib.blake2s(ascii((request.id, code)).encode(), digest_size=12).hexdigest()
            if self._record["seen"].get(queued.key, connection) != connection:
                return self._repeat(queued)
        try:
            self._check_room(request)
        except RequestRefused as refusal:
            self._manager.metrics.count_refusal(self.session.owner, refusal)
            return self._answer(queued, failure("SandboxError", str(refusal)))
        if queued.key:
            (seen := self._record["seen"])[queued.key] = connection
            if len(seen) > _MAX_CELLS_REMEMBERED + self._manager.quotas.waiting_calls:
                del seen[next(iter(seen))]
        self._waiting.append(queued)
        if not self.is_busy:
            self.is_busy = True
            self._manager.spawn(self._work())

    def interrupt(self) -> None:
        if self._cell:
            self._cell.cancel.set()

    async def restart(self, by_message: bool = False) -> None:
        """Clears the variables and keeps the files. Clients get the messages that jupyter_server sends.

        Raises:
            SandboxError: it was not restarted.
        """
        self._abort(self._take_cells())
        self.interrupt()
        async with self._turn, self.session.use() as box:
            await in_thread(box.reset)
            self._record.update(count=0, untold=[])
            if by_message:
                self._announce("status", {"execution_state": "restarting"})
            else:  # at "restarting", JupyterLab would say that the kernel has died
                request = self._writer.request("shutdown_request")
                self._announce("status", {"execution_state": "busy"}, request)
                self._announce("shutdown_reply", {"status": "ok", "restart": True}, request)
                self._announce("status", {"execution_state": "idle"}, request)
            self._writer = MessageWriter()
            self._announce("status", {"execution_state": "starting"})
            request = self._writer.request("kernel_info_request")
            for state in "busy", "idle":
                self._announce("status", {"execution_state": state}, request)

    def close(self) -> None:
        self._abort(self._take_cells())
        self.interrupt()
        if not self.is_busy:  # otherwise its last answer goes out first
            self.mailboxes.close("The kernel has ended.")

    def _check_room(self, request: KernelRequest) -> None:
        """Raises RequestRefused if the queue is full, and then until it is empty, to keep cells in order."""
        if self._overflowed:
            raise TooMany("An earlier request did not fit (--waiting-calls). Let the waiting ones end first.")
        self._overflowed = self.is_busy
        running = 1 if self._running else 0
        self.session.check_room(running + len(self._waiting) + 1)
        if (
            request.size + sum(queued.request.size for queued in self._waiting)
            > self._manager.quotas.request_bytes
        ):
            raise TooMany("The waiting requests are too large together (--request-mb). Let some end first.")
        self._overflowed = False

    async def _work(self) -> None:
        try:
            while self._waiting:
                async with self._turn:
                    if self._waiting:
                        await self._handle(self._waiting.popleft())
        finally:
            self.is_busy = False
            self._overflowed = False
            if self.session.has_ended:
                self.close()

    async def _handle(self, queued: _QueuedRequest) -> None:
        self._running = queued
        kind = queued.request.kind
        content = queued.request.content
        self._publish(queued, "status", {"execution_state": "busy"})
        try:
            if kind == "execute_request":
                reply: JsonObject | None = await self._execute(queued)
            elif answer := introspection.ANSWERS.get(kind):
                async with self.session.use() as box:
                    reply = await in_thread(answer, box, content)
            else:
                reply = self._reply_without_sandbox(queued)
        except (SandboxError, OSError, ValueError) as error:
            if isinstance(error, RequestRefused):  # it did not run, so it may come again
                self._record["seen"].pop(queued.key, None)
            reply = failure("ValueError" if isinstance(error, ValueError) else "SandboxError", str(error))
        except Exception:
            _log.exception("A Jupyter request failed.")
            reply = failure("SandboxError", "The server failed. Its log says why.")
        to_abort = []
        failed = queued.key and reply and reply["status"] == "error"
        if failed and not content.get("silent") and content.get("stop_on_error", True):
            await asyncio.sleep(_STRAGGLERS_SECONDS)
            to_abort = self._take_cells()
        self._running = None
        self._finish(queued, reply)
        self._abort(to_abort)
        if queued.key:
            self._last = queued
            queued.request = queued.request._replace(content={})

    async def _execute(self, queued: _QueuedRequest) -> JsonObject:
        content = queued.request.content
        record = self._record
        code = content.get("code")
        expressions = content.get("user_expressions") or {}
        if not isinstance(code, str) or not isinstance(expressions, dict):
            raise ValueError("code must be text, and user_expressions an object.")
        batcher = None
        if not content.get("silent"):
            if content.get("store_history", True):
                record["count"] += 1
            self._publish(queued, "execute_input", {"code": code, "execution_count": record["count"]})
            batcher = OutputBatcher(lambda kind, output: self._publish(queued, kind, output))
        self._cell = cell = NotebookCell(code, expressions, record["count"], batcher.put if batcher else None)
        if self._links:
            cell.make_link = functools.partial(self._links.add, self.session)
        try:
            async with self.session.use() as box:
                cell.untold = list(record["untold"])
                try:
                    return await in_thread(cell.run, box)
                finally:
                    record["untold"] = cell.untold[-10:]
        finally:
            self._cell = None
            if batcher:
                batcher.flush()

    def _reply_without_sandbox(self, queued: _QueuedRequest) -> JsonObject | None:
        """Returns the reply to a request that needs no sandbox, or None if the message takes no reply."""
        content = queued.request.content
        match queued.request.kind:
            case "kernel_info_request":
                return self._info
            case "history_request":
                return {"history": []}
            case "comm_info_request":
                return {"comms": {}}
            case "interrupt_request":
                self.interrupt()
                return {}
            case "shutdown_request":
                again = bool(content.get("restart"))
                self._manager.spawn(self._shut_down(again))
                return {"restart": again}
            case "comm_open":  # no target is known, and the protocol then wants the comm closed
                self._publish(queued, "comm_close", {"comm_id": _plain(content.get("comm_id")), "data": {}})
            case "debug_request":
                asked = {"request_seq": _plain(content.get("seq")), "command": _plain(content.get("command"))}
                return {"type": "response", "success": False, "message": "There is no debugger.", **asked}
            case kind if kind.endswith("_request"):
                return failure("NotImplementedError", f"This kernel does not take {kind}.")
        return None

    async def _shut_down(self, again: bool) -> None:
        try:
            await (self.restart(by_message=True) if again else self._manager.end(self.session))
        except SandboxError as error:
            self._record["untold"] = [f"The kernel was not restarted: {error}"]

    def _repeat(self, queued: _QueuedRequest) -> None:
        """Answers a cell that a client sends again after it lost its connection, without running it twice."""
        first = next(
            (j for j in (self._running, self._last, *self._waiting) if j and j.key == queued.key), None
        )
        if first and (first is not self._last or first.size <= _MAX_REPLAYED):
            (queued if first is self._last else first).mailbox.unanswered -= 1
            if first.size <= _MAX_REPLAYED:
                queued.mailbox.put_again(first.transcript)
            first.mailbox = queued.mailbox
        else:
            self._answer(queued, failure("SandboxError", "This request came before, and is not run again."))

    def _take_cells(self) -> list[_QueuedRequest]:
        cells = [queued for queued in self._waiting if queued.key]
        self._waiting = deque(queued for queued in self._waiting if not queued.key)
        return cells

    def _abort(self, requests: list[_QueuedRequest]) -> None:
        for queued in requests:
            self._record["seen"].pop(queued.key, None)
            self._answer(queued, {"status": "aborted"})

    def _answer(self, queued: _QueuedRequest, reply: JsonObject | None) -> None:
        self._publish(queued, "status", {"execution_state": "busy"})
        self._finish(queued, reply)
        if self._running:  # or a notebook would show the kernel as idle
            self._publish(self._running, "status", {"execution_state": "busy"})

    def _finish(self, queued: _QueuedRequest, reply: JsonObject | None) -> None:
        request = queued.request
        if reply is not None:
            # A notebook numbers a cell whose reply has a count.
            ran = queued.key and reply["status"] != "aborted"
            more = {"execution_count": self._record["count"]} if ran else {}
            if queued.key and reply["status"] == "error" and not request.content.get("silent"):
                self._publish(queued, "error", {key: reply[key] for key in ("ename", "evalue", "traceback")})
            kind = request.kind.removesuffix("_request") + "_reply"
            message = self._writer.write(request.channel, kind, {"status": "ok", **reply, **more}, request)
            queued.mailbox.put(self._add_to_transcript(queued, message))
            if kind == "shutdown_reply":  # for the other clients
                self._publish(queued, kind, {"status": "ok", **reply})
        self._publish(queued, "status", {"execution_state": "idle"})
        queued.mailbox.unanswered -= 1

    def _publish(self, queued: _QueuedRequest, kind: str, content: JsonObject) -> None:
        self.mailboxes.publish(
            self._add_to_transcript(queued, self._writer.write("iopub", kind, content, queued.request))
        )

    def _announce(self, kind: str, content: JsonObject, parent: KernelRequest | None = None) -> None:
        self.mailboxes.publish(self._writer.write("iopub", kind, content, parent))

    def _add_to_transcript(self, queued: _QueuedRequest, message: KernelMessage) -> KernelMessage:
        queued.size += message.size
        if queued.size <= _MAX_REPLAYED:
            queued.transcript.append(message)
        return message


def _plain(value: object) -> str | int | None:
    """Returns a client's value if it is safe to write out again, and otherwise None."""
    return value if isinstance(value, str | int) else None
