"""A session as a Jupyter kernel: its requests in order, and each one's answer."""

import asyncio
import hashlib
import logging
from collections import deque
from dataclasses import dataclass, field

from ...errors import SandboxError
from ..manager import Manager
from ..refusals import Refusal, TooMany
from ..session import Session
from . import introspection
from .cells import Cell, failure
from .mailboxes import Mailbox, Mailboxes
from .messages import Author, Content, Message, Request
from .relay import Relay

_MOST_REMEMBERED = 256  # cells, so that one which is sent again does not run again
_MOST_REPLAYED = 256 << 10  # of the last cell's messages
# Requests already on their way when a cell fails must be aborted with the rest, as after "Run all".
_STRAGGLERS_SECONDS = 0.03
_log = logging.getLogger("sandcell")


@dataclass
class _Job:
    request: Request
    mailbox: Mailbox
    key: str = ""  # a cell's
    transcript: list[Message] = field(default_factory=list)
    size: int = 0  # of all its messages, kept or not


class Kernel:
    """Use it on the event loop. `info` is the content of its kernel_info_reply."""

    def __init__(self, manager: Manager, session: Session, info: Content) -> None:
        self._manager, self.session, self._info = manager, session, info
        self.mailboxes, self._author = Mailboxes(), Author()
        self._waiting: deque[_Job] = deque()
        self._running: _Job | None = None
        self._last: _Job | None = None
        self._cell: Cell | None = None
        self._turn = asyncio.Lock()  # a request's, or a restart's
        self.is_busy = self._overflowed = False
        self._record = session.record
        self._record.setdefault("count", 0)
        self._record.setdefault("untold", [])
        self._record.setdefault("seen", {})  # for each recent cell, the connection that brought it
        session.on_end.append(self._close)

    def receive(self, request: Request, mailbox: Mailbox, connection: str) -> None:
        job = _Job(request, mailbox)
        mailbox.unanswered += 1
        if request.kind != "execute_request" and (
            request.channel == "control" or request.kind in ("interrupt_request", "shutdown_request")
        ):
            return self._answer(job, self._at_once(job))
        if request.kind == "execute_request":
            code = _plain(request.content.get("code"))
            job.key = hashlib.blake2s(ascii((request.id, code)).encode(), digest_size=12).hexdigest()
            if self._record["seen"].get(job.key, connection) != connection:
                return self._repeat(job)
        try:
            self._check_room(request)
        except Refusal as refusal:
            self._manager.metrics.count_refusal(self.session.owner, refusal)
            return self._answer(job, failure("SandboxError", str(refusal)))
        if job.key:
            (seen := self._record["seen"])[job.key] = connection
            if len(seen) > _MOST_REMEMBERED + self._manager.caps.waiting_calls:
                del seen[next(iter(seen))]
        self._waiting.append(job)
        if not self.is_busy:
            self.is_busy = True
            self._manager.spawn(self._work())

    def interrupt(self) -> None:
        if self._cell:
            self._cell.cancel.set()

    async def restart(self, by_message: bool = False) -> None:
        """Tells every client, in the messages that jupyter_server's would get. Files stay.

        Raises:
            SandboxError: it was not restarted.
        """
        self._abort(self._take_cells())
        self.interrupt()
        async with self._turn, self.session.use() as box:
            await asyncio.to_thread(box.reset)
            self._record.update(count=0, untold=[])
            if by_message:
                self._announce("status", {"execution_state": "restarting"})
            else:  # at "restarting", JupyterLab would say that the kernel has died
                request = self._author.request("shutdown_request")
                self._announce("status", {"execution_state": "busy"}, request)
                self._announce("shutdown_reply", {"status": "ok", "restart": True}, request)
                self._announce("status", {"execution_state": "idle"}, request)
            self._author = Author()
            self._announce("status", {"execution_state": "starting"})
            request = self._author.request("kernel_info_request")
            for state in "busy", "idle":
                self._announce("status", {"execution_state": state}, request)

    def _close(self) -> None:
        self._abort(self._take_cells())
        self.interrupt()
        if not self.is_busy:  # otherwise its last answer goes out first
            self.mailboxes.close("The kernel has ended.")

    def _check_room(self, request: Request) -> None:
        """Once a cell is refused, so are all until the rest have run: later ones must not overtake it."""
        if self._overflowed:
            raise TooMany("An earlier request did not fit (--waiting-calls). Let the waiting ones end first.")
        self._overflowed = self.is_busy
        self.session.check_room(len(self._waiting) + bool(self._running) + 1)
        if request.size + sum(job.request.size for job in self._waiting) > self._manager.caps.request_bytes:
            raise TooMany("The waiting requests are too large together (--request-mb). Let some end first.")
        self._overflowed = False

    async def _work(self) -> None:
        try:
            while self._waiting:
                async with self._turn:
                    if self._waiting:
                        await self._handle(self._waiting.popleft())
        finally:
            self.is_busy = self._overflowed = False
            if self.session.ended:
                self._close()

    async def _handle(self, job: _Job) -> None:
        self._running, kind, content = job, job.request.kind, job.request.content
        self._publish(job, "status", {"execution_state": "busy"})
        try:
            if kind == "execute_request":
                reply: Content | None = await self._execute(job)
            elif answer := introspection.ANSWERS.get(kind):
                async with self.session.use() as box:
                    reply = await asyncio.to_thread(answer, box, content)
            else:
                reply = self._at_once(job)
        except (SandboxError, OSError, ValueError) as error:
            if isinstance(error, Refusal):  # it did not run, so it may come again
                self._record["seen"].pop(job.key, None)
            reply = failure("ValueError" if isinstance(error, ValueError) else "SandboxError", str(error))
        except Exception:
            _log.exception("A Jupyter request failed.")
            reply = failure("SandboxError", "The server failed. Its log says why.")
        doomed = []
        failed = job.key and reply and reply["status"] == "error"
        if failed and not content.get("silent") and content.get("stop_on_error", True):
            await asyncio.sleep(_STRAGGLERS_SECONDS)
            doomed = self._take_cells()
        self._running = None
        self._finish(job, reply)
        self._abort(doomed)
        if job.key:
            self._last, job.request = job, job.request._replace(content={})

    async def _execute(self, job: _Job) -> Content:
        content, record = job.request.content, self._record
        code, expressions = content.get("code"), content.get("user_expressions") or {}
        if not isinstance(code, str) or not isinstance(expressions, dict):
            raise ValueError("code must be text, and user_expressions an object.")
        relay = None
        if not content.get("silent"):
            record["count"] += bool(content.get("store_history", True))
            self._publish(job, "execute_input", {"code": code, "execution_count": record["count"]})
            relay = Relay(lambda kind, output: self._publish(job, kind, output))
        self._cell = cell = Cell(code, expressions, record["count"], relay.put if relay else None)
        try:
            async with self.session.use() as box:
                cell.untold = list(record["untold"])
                try:
                    return await asyncio.to_thread(cell.run, box)
                finally:
                    record["untold"] = cell.untold[-10:]
        finally:
            self._cell = None
            if relay:
                relay.flush()

    def _at_once(self, job: _Job) -> Content | None:
        """The reply to a request that needs no sandbox. None for a message that takes no reply."""
        content = job.request.content
        match job.request.kind:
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
                self._publish(job, "comm_close", {"comm_id": _plain(content.get("comm_id")), "data": {}})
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

    def _repeat(self, job: _Job) -> None:
        """For a cell that a client sends again after it lost its connection."""
        first = next((j for j in (self._running, self._last, *self._waiting) if j and j.key == job.key), None)
        if first and (first is not self._last or first.size <= _MOST_REPLAYED):
            (job if first is self._last else first).mailbox.unanswered -= 1
            if first.size <= _MOST_REPLAYED:
                job.mailbox.put_again(first.transcript)
            first.mailbox = job.mailbox
        else:
            self._answer(job, failure("SandboxError", "This request came before, and is not run again."))

    def _take_cells(self) -> list[_Job]:
        cells = [job for job in self._waiting if job.key]
        self._waiting = deque(job for job in self._waiting if not job.key)
        return cells

    def _abort(self, jobs: list[_Job]) -> None:
        for job in jobs:
            self._record["seen"].pop(job.key, None)
            self._answer(job, {"status": "aborted"})

    def _answer(self, job: _Job, reply: Content | None) -> None:
        self._publish(job, "status", {"execution_state": "busy"})
        self._finish(job, reply)
        if self._running:  # or a notebook would show the kernel as idle
            self._publish(self._running, "status", {"execution_state": "busy"})

    def _finish(self, job: _Job, reply: Content | None) -> None:
        request = job.request
        if reply is not None:
            ran = (
                job.key and reply["status"] != "aborted"
            )  # a notebook numbers a cell whose reply has a count
            more = {"execution_count": self._record["count"]} if ran else {}
            if job.key and reply["status"] == "error" and not request.content.get("silent"):
                self._publish(job, "error", {key: reply[key] for key in ("ename", "evalue", "traceback")})
            kind = request.kind.removesuffix("_request") + "_reply"
            message = self._author.write(request.channel, kind, {"status": "ok", **reply, **more}, request)
            job.mailbox.put(self._kept(job, message))
            if kind == "shutdown_reply":  # for the other clients
                self._publish(job, kind, {"status": "ok", **reply})
        self._publish(job, "status", {"execution_state": "idle"})
        job.mailbox.unanswered -= 1

    def _publish(self, job: _Job, kind: str, content: Content) -> None:
        self.mailboxes.publish(self._kept(job, self._author.write("iopub", kind, content, job.request)))

    def _announce(self, kind: str, content: Content, parent: Request | None = None) -> None:
        self.mailboxes.publish(self._author.write("iopub", kind, content, parent))

    def _kept(self, job: _Job, message: Message) -> Message:
        job.size += message.size
        if job.size <= _MOST_REPLAYED:
            job.transcript.append(message)
        return message


def _plain(value: object) -> str | int | None:
    """Of a client's value, what is safe to write out again."""
    return value if isinstance(value, str | int) else None
