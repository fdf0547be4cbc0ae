"""Passes a client's requests to its guest, within the server's ceilings. Nothing in them is trusted."""

import contextlib
import dataclasses
import errno
import secrets
import time
import weakref
from collections.abc import Callable, Mapping

from ...approval import Approver
from ...backends.remote import protocol
from ...box import Sandbox
from ...errors import ServerError
from ...host import mutations
from ...host.channel import TICK, Channel, ChannelClosed
from ...host.connection import Connection
from ...host.decision import Rules
from ...host.execution import Execution
from ...host.functions import ClientsFunction, HostFunction, by_name
from ...host.job_commands import JobUse
from ...host.job_tracker import Checker
from ...host.pending import PendingNotes
from ...host.questions import Questions
from ...host.running import Answerer, RunningCall
from ...host.saver import pickling_library
from ...limits import MAX_INPUT_CHARS
from ...policy import Policy
from ...policy.ceiling import within
from ...policy.policy import EVERYTHING
from ...wire import messages as wire
from ...wire.frames import MAX_FRAME
from .answerer import RemoteAnswerer, always_approve, judge_again
from .exchange import ClientExchange
from .transfers import TransferLog

AskClient = Callable[[wire.JobCheck], wire.Message | None]
CALLS = (wire.RunPython, wire.RunShell, wire.UseJob)
_READS = (wire.JobRequest, wire.ReadFile, wire.ListFiles, wire.ListLibraries)
# The guest checks these itself, as it does for a saved session, which is no more trusted.
_FORWARDED_UNCHANGED = (
    wire.JobRequest,
    wire.ListFiles,
    wire.ListLibraries,
    wire.ListTree,
    wire.Ping,
    wire.Reset,
    wire.SetTerminal,
)
_SAVE_SECONDS = 300
_SILENCE_SECONDS = 120
_MAX_READ = MAX_FRAME // 2
_PATHS_A_PAGE = 1000
_MAX_FUNCTIONS = 10_000
# A helper in the session already finds every start of a program refused. This is for one in a new process.
_NO_PROGRAMS = """\
def __refuse(event, arguments):
    if event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"):
        raise PermissionError(1, "The server's policy lets no program be started from here")
__import__("sys").addaudithook(__refuse)
"""


class RequestForwarder:
    """Checks and forwards the requests of one session. `workspace` is the path that its client was told."""

    def __init__(
        self, policy: Policy, ceiling: Policy, max_seconds: float, workspace: str, ask_client: AskClient
    ) -> None:
        self._ask_client = ask_client
        self._transfers = TransferLog()
        self._policy = within(policy, ceiling)
        self._max_seconds = max_seconds
        self._first_workspace = self._last_workspace = workspace
        self._allows_all = EVERYTHING in (ceiling.allow or ())
        # By each guest: our numbers for its marks, and its own. After a sleep, its own would be used again.
        self._marks: weakref.WeakKeyDictionary[Channel, dict[int, int]] = weakref.WeakKeyDictionary()

    @property
    def has_checkpoints(self) -> bool:
        return any(marks and not channel.has_ended for channel, marks in list(self._marks.items()))

    def release_checkpoints(self, box: Sandbox) -> None:
        """Frees those of a client that has left. It blocks. Raises SandboxError or OSError."""
        guest = box.core.connection
        with guest.turn():
            for number in self._marks.pop(guest.channel, {}).values():
                guest.ask(wire.ReleaseCheckpoint(number=number), wire.Done)

    def serve(self, box: Sandbox, exchange: ClientExchange) -> bytes:
        """Serves a request, and returns the reply's frame. It blocks, so call it on a worker thread.

        Raises:
            ChannelClosed: the guest has ended.
            SandboxError: the request was not begun.
        """
        guest = box.core.connection
        if isinstance(exchange.request, _READS) or (guest.running and runs_beside_calls(exchange.request)):
            with guest.look():
                return self._frame_of_reply(box, exchange)
        is_reset = isinstance(exchange.request, wire.Reset)  # see `Core.reset`
        with guest.keeping_the_guest() if is_reset else contextlib.nullcontext():
            with guest.turn():
                require_no_loss(guest, exchange)  # so that it is not counted as a change
            change = mutations.of_request(exchange.request)
            with guest.change(change) if change else guest.turn(), guest.stoppable_by(exchange.cancelled):
                return self._frame_of_reply(box, exchange)

    def _frame_of_reply(self, box: Sandbox, exchange: ClientExchange) -> bytes:
        guest = box.core.connection
        request = exchange.request
        require_no_loss(guest, exchange)
        is_restore = isinstance(request, wire.Reset) and request.files
        if guest.pending and (is_restore or isinstance(request, wire.SaveVariables)):
            pending = guest.take_pending()  # it belongs with the state, which the client is taking over
            exchange.send(protocol.Noted(notes=pending.sentences()))
        channel = guest.channel
        try:
            reply = self._reply(box, exchange)
            guest.require_covered(request)
            return exchange.frame_of(reply)
        except ChannelClosed:
            if guest.channel is channel:
                guest.is_down = True
            raise

    def _reply(self, box: Sandbox, exchange: ClientExchange) -> wire.Message:
        channel = box.core.connection.channel
        if box.workspace != self._first_workspace:
            self._follow_workspace(box.core.connection, exchange.request)
        match request := exchange.request:
            case wire.RunPython():
                return self._call(box, exchange, request, "python", request.code)
            case wire.RunShell():
                return self._call(box, exchange, request, "terminal", request.script)
            case wire.UseJob():
                return self._call(
                    box, exchange, request, "terminal", str(JobUse(request.action, request.number))
                )
            case wire.RunHelper():
                text = f"{request.source}\n{request.name}(*{request.arguments})"
                if not (request.in_session or self._allows_all):
                    request.source = _NO_PROGRAMS + request.source
                return self._run_logged(box, exchange, request, text, self._max_seconds)
            case wire.SaveVariables() | wire.LoadVariables():
                request.payload = pickling_library()
                text = type(request).__name__
                return self._run_logged(box, exchange, request, text, max(self._max_seconds, _SAVE_SECONDS))
            case wire.MakeCheckpoint() | wire.Rewind() | wire.ReleaseCheckpoint():
                return self._serve_checkpoint(box, exchange, request)
            case wire.TakeUnreported() if box.core.files.written:  # from before a sleep
                return wire.Unreported(paths=box.core.files.written.take(_PATHS_A_PAGE), more=True)
            case wire.WriteFiles():
                for piece in request.pieces:
                    if piece.mode:
                        piece.mode &= 0o777
            case wire.ReadFile():
                _check_sizes([request.size])
            case wire.ReadPieces():
                _check_sizes([piece.size for piece in request.pieces])
            case _ if not isinstance(request, (*_FORWARDED_UNCHANGED, wire.TakeUnreported)):
                raise ServerError(f"{type(request).__name__} is not a request that the server takes.")
        return self._transfers.serve(box, request, lambda: _forward(channel, exchange))

    def _follow_workspace(self, guest: Connection, request: wire.Message) -> None:
        """Rewrites the workspace's old path in a request, as `restricted` may wake in another folder."""
        workspace = guest.workspace
        if workspace != self._last_workspace:
            self._last_workspace = workspace
            note = f"The session has slept or moved. The working directory is now {workspace}"
            guest.pending.add(PendingNotes(notes=[note]))
        if isinstance(request, wire.RunHelper):
            request.arguments = request.arguments.replace(self._first_workspace, workspace)
        elif isinstance(request, wire.ReadFile):
            request.path = request.path.replace(self._first_workspace, workspace)
        elif isinstance(request, wire.WriteFiles):
            for piece in request.pieces:
                piece.path = piece.path.replace(self._first_workspace, workspace)

    def _call(
        self,
        box: Sandbox,
        exchange: ClientExchange,
        request: wire.RunPython | wire.RunShell | wire.UseJob,
        tool: str,
        text: str,
    ) -> wire.Message:
        guest = box.core.connection
        rules = dataclasses.replace(box.core.rules, policy=self._policy)
        timeout = _capped(request.timeout, self._max_seconds)
        caller = _RemoteCaller(exchange, request.stream, self._ask_client)
        call = Execution(guest, rules, caller, timeout, [exchange.cancelled], stdin=request.payload)
        call.cpu_seconds = request.cpu_seconds
        call.case = None if isinstance(request, wire.UseJob) else request.case
        call.job = request.job[:32] if isinstance(request, wire.RunShell) else ""
        call.is_one_off = isinstance(request, wire.RunShell) and request.is_one_off
        call.restarts_the_guest = False  # the client may have a later state than ours, and chooses
        if isinstance(request, wire.RunPython) and request.functions:
            call.offer(_clients_functions(request.functions))
        asked = time.monotonic()
        try:
            with box.core.admit(tool, text, call.cancels):
                if time.monotonic() > asked + TICK and not exchange.cancelled.is_set():
                    exchange.send(protocol.Began())
                result = call.run(tool, text)
        except ChannelClosed:
            if call.was_never_sent(guest.channel):
                exchange.send(protocol.NeverRan())
            raise
        if not call.ended:
            hint = f"Refused, and nothing ran: {result.error}"
            return wire.CallEnded(finished=wire.Finished(status="denied", hint=hint))
        if call.notes:
            exchange.send(protocol.Noted(notes=call.notes))
        return call.ended

    def _run_logged(
        self,
        box: Sandbox,
        exchange: ClientExchange,
        request: wire.CallRequest,
        text: str,
        max_seconds: float,
    ) -> wire.Message:
        request.timeout = _capped(request.timeout, max_seconds)
        request.stream = False
        is_saving = not isinstance(request, wire.RunHelper)  # which must not fail for lack of a place
        with (
            contextlib.nullcontext() if is_saving else box.core.admit("helper", text, [exchange.cancelled]),
            box.core.rules.audit.record(box.backend, "helper", text[:MAX_INPUT_CHARS], "allowed") as log,
        ):
            if exchange.cancelled.is_set():  # it may have had no place among its token's running calls
                return wire.HelperEnded(finished=None, stop=wire.Stop(cause="interrupted"))
            reply = _forward(box.core.connection.channel, exchange)
            finished = reply.finished if isinstance(reply, wire.HelperEnded) and not reply.stop else None
            log(finished.status if finished else "error")
        return reply

    def _serve_checkpoint(
        self,
        box: Sandbox,
        exchange: ClientExchange,
        request: wire.MakeCheckpoint | wire.Rewind | wire.ReleaseCheckpoint,
    ) -> wire.Message:
        marks = self._marks.setdefault(box.core.connection.channel, {})
        if isinstance(request, wire.MakeCheckpoint):
            request.timeout = _capped(request.timeout, _SILENCE_SECONDS)
            request.regions = ()
            if isinstance(reply := _forward(box.core.connection.channel, exchange), wire.CheckpointMade):
                marks[number := secrets.randbits(48)] = reply.number
                reply.number = number
            return reply
        is_release = isinstance(request, wire.ReleaseCheckpoint)
        if request.number not in marks:
            gone = "The mark is gone: the session has slept since, or the server was started anew"
            return wire.Done() if is_release else wire.Failed(errno=errno.ENOENT, reason=gone)
        request.number = marks.pop(request.number) if is_release else marks[request.number]
        return _forward(box.core.connection.channel, exchange)


@dataclasses.dataclass
class _RemoteCaller:
    """Passes a call's output and questions on to the client. The server's own policy has the last word."""

    exchange: ClientExchange
    wants_output: bool
    ask_client: AskClient

    @property
    def approve(self) -> Approver:
        return always_approve

    def show(self, stream: wire.Stream, text: str) -> None:
        self.exchange.send(wire.OutputChunk(text=text, stream=stream))

    def answerer(self, call: RunningCall) -> Answerer:
        own = [name for name, function in call.rules.functions.items() if not function.runs_at_the_client]
        return RemoteAnswerer(call, self.exchange, own)

    def job_checker(self, rules: Rules, may_ask: bool) -> Checker:
        questions = Questions(rules)
        ask_client = self.ask_client

        def check(asked: wire.JobCheck) -> wire.Allowed | wire.Refused:
            question = wire.CheckCommand(words=asked.words, expanded=True)
            match answer := ask_client(asked):
                case wire.Allowed():
                    return judge_again(questions, question, answer)
                case wire.Refused():
                    return answer
            return questions.check(question, None)  # the client has gone, so nobody can say yes

        return check


def runs_beside_calls(request: wire.Message) -> bool:
    """Says whether a request need not wait for a running call: a read, or a host function's write."""
    return isinstance(request, _READS) or (isinstance(request, wire.WriteFiles) and request.at_once)


def take_pending(box: Sandbox) -> PendingNotes:
    """Gives what the session has lost, once a guest that has ended is back. Raises SandboxError."""
    with box.core.connection.turn():
        return box.core.connection.take_pending()


def require_no_loss(guest: Connection, exchange: ClientExchange) -> None:
    """Raises ChannelClosed if changes are gone, so that the client learns of it as of any guest's end."""
    if guest.pending.loss != "none":
        if isinstance(exchange.request, CALLS):
            exchange.send(protocol.NeverRan())
        raise ChannelClosed("it came back without some changes")


def _clients_functions(docs: Mapping[str, str]) -> dict[str, HostFunction]:
    if len(docs) > _MAX_FUNCTIONS:
        raise ServerError(f"One call brings at most {_MAX_FUNCTIONS:,} host functions.")
    try:
        return by_name(ClientsFunction(name, doc) for name, doc in docs.items())
    except ValueError:
        raise ServerError("A host function needs a name that Python can call.") from None


def _capped(seconds: float, most: float) -> float:
    return seconds if 0 < seconds < most else most


def _check_sizes(sizes: list[int]) -> None:
    if min(sizes, default=0) < 0 or sum(sizes) > _MAX_READ:
        raise ServerError(f"One request reads at most {_MAX_READ >> 20} MB.")


def _forward(channel: Channel, exchange: ClientExchange) -> wire.Message:
    """Sends a request to the guest, and returns its reply. Raises ChannelClosed."""
    request = exchange.request
    ends = time.monotonic() + (request.timeout if isinstance(request, wire.CallRequest) else 0)

    def in_time() -> bool:
        return not exchange.cancelled.is_set() and time.monotonic() < ends

    def pass_question_on(message: wire.Message) -> bool:
        if not isinstance(message, wire.Question):
            return False
        if answer := exchange.ask(message, in_time):
            channel.send(wire.HostAnswer(ticket=answer.ticket, body=wire.Done(), payload=answer.payload))
        return True

    with channel.expecting(request):
        channel.send(request)
        deadline = ends + _SILENCE_SECONDS
        return channel.await_reply(request.id, lambda: deadline, pass_question_on, exchange.cancelled.is_set)
