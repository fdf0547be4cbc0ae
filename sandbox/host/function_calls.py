"""Runs one snippet's calls of host functions, each on a thread, and moves their values in pieces."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

from ..errors import SandboxError
from ..wire import messages as wire
from ..wire.values.codec import Encoded, decode
from ..wire.values.stream import CannotCross, LibraryMissing, TooLarge
from .arguments import Arguments
from .channel import TICK, ChannelClosed
from .decision import Decision
from .functions import HostFunction, StopSnippet
from .running import RunningCall

MAX_AT_ONCE = 16
_MAX_WAITING = 256  # as many as the guest's supervisor lets ask at a time
_ERROR_CHARS = 2000
# Given the ticket of the question, the tool and the arguments' text, on the function's thread.
Decide = Callable[[int, str, str], Decision]


class Abandoned(BaseException):
    """Raised when nobody waits for this function's call any more."""


class _FunctionCall:
    """The state of one call of a host function, which the snippet's thread and its own both use."""

    def __init__(self, function: HostFunction, question: wire.Question, size: int) -> None:
        self.function = function
        self.number = question.ticket
        self.question = question  # the latest, which is yet to be answered
        self.size = size
        self.charged = 0  # the memory that its arguments take
        self.context = contextvars.copy_context()
        self.wants_a_piece = False
        self.heard: queue.SimpleQueue[wire.Question | None] = queue.SimpleQueue()  # None ends any wait
        self.result: Iterator[bytes] | None = None  # the pieces that are yet to be fetched
        self.audit_line = contextlib.ExitStack()


class FunctionCalls:
    """One snippet's calls of functions. `hear`, `check` and `finish` are for the snippet's own thread."""

    def __init__(self, call: RunningCall, decide: Decide) -> None:
        self._call = call
        self._decide = decide
        self._memory = call.rules.limits.memory_mb << 20
        self._changed = threading.Condition()
        self._waiting: deque[_FunctionCall] = deque()
        self._begun: dict[int, _FunctionCall] = {}
        self._running: set[_FunctionCall] = set()  # those that are in the user's function
        self._is_over = False
        self._failure: BaseException | None = None

    def has(self, number: int) -> bool:
        return number in self._begun

    def hear(self, question: wire.Question) -> None:
        """Takes a question about a host function, and never waits for one."""
        body = question.body
        if isinstance(body, wire.CallFunction):
            answer = self._enqueue(question, body)
        elif isinstance(body, wire.AboutCall) and (call := self._begun.get(body.call)):
            answer = self._go_on(call, question)
        else:
            answer = wire.Refused(reason="The host does not offer that.")
        if answer:
            self._call.reply(question.ticket, answer)

    def check(self) -> None:
        """Raises what must stop the snippet, such as an audit log that cannot be written."""
        if self._failure:
            raise self._failure

    def finish(self, waits: bool) -> None:
        """Gives up every call. With `waits`, a function that runs still gets the rest of the time."""
        with self._changed:
            self._is_over = True
            self._waiting.clear()
            try:
                while waits and self._running and self._call.in_time():
                    self._changed.wait(TICK)
            finally:
                self._call.connection.function_access.revoke()
                for call in self._begun.values():
                    call.heard.put(None)
                    call.audit_line.close()

    def _enqueue(self, question: wire.Question, body: wire.CallFunction) -> wire.AnswerBody | None:
        function = self._call.rules.functions.get(body.name)
        if not function or body.size < 0 or len(question.payload) > wire.SMALL_ARGUMENTS:
            return wire.Refused(reason="The host does not offer that.")
        if body.size > self._memory:
            return wire.Raised(error=f"{body.name}() was given more than the sandbox's memory (memory_mb).")
        with self._changed:
            if len(self._waiting) >= _MAX_WAITING:
                return wire.Refused(reason=f"{_MAX_WAITING} calls of host functions are waiting already.")
            self._waiting.append(_FunctionCall(function, question, body.size))
            self._begin_what_fits()
        return None

    def _begin_what_fits(self) -> None:
        while self._waiting and len(self._begun) < MAX_AT_ONCE:
            if sum(each.size for each in self._begun.values()) + self._waiting[0].size > self._memory:
                return
            call = self._waiting.popleft()
            self._begun[call.number] = call
            # A daemon, so that a function that hangs holds neither the call nor the program's exit.
            threading.Thread(target=call.context.run, args=[self._work, call], daemon=True).start()

    def _go_on(self, call: _FunctionCall, question: wire.Question) -> wire.AnswerBody | None:
        match question.body:
            case wire.PutPiece() if call.wants_a_piece and question.payload:
                call.wants_a_piece = False
                call.heard.put(question)
                return None
            case wire.GetPiece() if call.result and (piece := next(call.result, None)):
                return wire.Done(payload=piece)
            case wire.EndCall():
                call.result = None
                call.heard.put(None)
                return wire.Done()
        return wire.Refused(reason="That does not fit the call.")

    # On the function's thread

    def _work(self, call: _FunctionCall) -> None:
        try:
            answer = self._answer(call)
            if self._is_over or not self._call.in_time():
                return
            self._call.reply(call.question.ticket, answer)
            if call.result:
                call.heard.get()  # it keeps its place, so that only so many results are held
        except (Abandoned, ChannelClosed):  # the snippet's own thread meets the channel's end too
            pass
        except BaseException as error:
            self._failure = error
        finally:
            with self._changed:
                self._begun.pop(call.number, None)
                self._begin_what_fits()

    def _answer(self, call: _FunctionCall) -> wire.AnswerBody:
        name = call.function.name
        charge = functools.partial(self._charge, call)
        try:
            arguments = Arguments.of(decode(self._pieces(call), call.size, charge))
        except Abandoned:
            raise
        except BaseException as error:  # a library's panic is no Exception
            raised = _raised(f"The host cannot take the arguments of {name}()", error)
            raised.lacks_library = isinstance(error, LibraryMissing)
            return raised
        with contextlib.ExitStack() as access:
            with self._changed:
                self._require_wanted()
                access.enter_context(self._call.connection.function_access.given())
            decision = self._decide(call.question.ticket, f"{name}()", arguments.text)
            if decision.refusal:
                return wire.Refused(reason=decision.refusal)
            with self._recorded(call, decision) as log:
                try:
                    if decision.text != arguments.text:
                        arguments = arguments.edited(decision.text, charge)
                    value = call.function.call(arguments.args, arguments.kwargs)
                except StopSnippet:
                    log("ok")
                    return wire.Raised(error="", stops_the_snippet=True)
                except BaseException as error:
                    answer: wire.AnswerBody = _raised(f"{name}() failed", error)
                else:
                    answer = self._returned(call, value)
                log("ok" if isinstance(answer, wire.Returned) else "error")
                return answer

    def _returned(self, call: _FunctionCall, value: object) -> wire.Returned | wire.Raised:
        try:
            encoded = Encoded(value, self._memory)
        except BaseException as error:
            return _raised(f"The sandbox cannot be given the result of {call.function.name}()", error)
        pieces = encoded.pieces(wire.VALUE_PIECE)
        first = next(pieces)
        if len(first) < encoded.size:
            call.result = pieces
        return wire.Returned(call=call.number, size=encoded.size, payload=first)

    @contextlib.contextmanager
    def _recorded(self, call: _FunctionCall, decision: Decision) -> Iterator[Callable[[str], None]]:
        """Puts the call in the audit log. `finish` ends the line of a function that outlasts the snippet."""
        rules = self._call.rules
        line = rules.audit.record(rules.backend, f"{call.function.name}()", decision.text, decision.verdict)
        with self._changed:
            self._require_wanted()
            log = call.audit_line.enter_context(line)
            log("timeout")
            self._running.add(call)
        try:
            yield log
        finally:
            with self._changed:
                self._running.discard(call)
                self._changed.notify_all()
                call.audit_line.close()

    def _require_wanted(self) -> None:
        if self._is_over or not self._call.in_time():
            raise Abandoned

    def _pieces(self, call: _FunctionCall) -> Iterator[bytes]:
        if call.question.payload:
            yield call.question.payload
        while True:
            call.wants_a_piece = True
            try:
                self._call.reply(call.question.ticket, wire.PieceWanted(call=call.number))
            except (ChannelClosed, SandboxError):
                raise Abandoned from None
            if not (question := call.heard.get()):
                raise Abandoned
            call.question = question
            yield question.payload

    def _charge(self, call: _FunctionCall, size: int) -> None:
        """Counts the arguments' memory. That is rough, so they may have twice the sandbox's."""
        call.charged += size
        if call.charged > wire.SMALL_ARGUMENTS:
            with self._changed:
                if sum(each.charged for each in self._begun.values()) > 2 * self._memory:
                    raise TooLarge("they would take more than twice the sandbox's memory (memory_mb)")


def _raised(what: str, error: BaseException) -> wire.Raised:
    reason = error if isinstance(error, CannotCross | TooLarge) else f"{type(error).__name__}: {error}"
    return wire.Raised(error=f"{what}: {reason}"[:_ERROR_CHARS])
