"""One turn of an agent as a stream of small events, for a user interface."""

import contextvars
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from sandbox import Approval

from .prompting.history import input_of
from .protocol.replies import prose_so_far


@dataclass(frozen=True)
class Text:
    """A piece of the model's prose, as it is written."""

    text: str


@dataclass(frozen=True)
class Call:
    """A step is about to run."""

    tool: str
    input: str


@dataclass(frozen=True)
class Output:
    """A piece of the running step's output."""

    text: str


@dataclass(frozen=True)
class Step:
    tool: str
    input: str
    status: str
    observation: str
    files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    """The whole answer, whether or not it was streamed. Not `complete` at the step limit, or if cut off."""

    text: str
    complete: bool = True
    cut_off: bool = False


Event = Text | Call | Output | Step | Answer
_STOP_SECONDS = 10


def run_turn(
    agent: Any,
    question: str,
    thread_id: str = "default",
    *,
    approve: Callable[[Approval], bool | str] | None = None,
) -> Generator[Event, None, None]:
    """Asks one question. Each Call is followed by its Output and its Step; the last event is the Answer.

    `approve` is called on the thread that iterates. Ctrl-C, an exception in `approve`, or closing the
    iterator stops the running step and leaves the conversation fit for the next turn.
    """
    turn = _Turn(asks=approve is not None)
    work = threading.Thread(
        target=contextvars.copy_context().run, args=[turn.run, agent, question, thread_id], daemon=True
    )
    work.start()
    try:
        while (item := turn.next()) is not None:
            if isinstance(item, BaseException):
                raise item
            if isinstance(item, tuple):
                assert approve
                approval, answer = item
                answer.set_result(approve(approval))
            else:
                yield item
    finally:
        turn.cancel.set()
        if not turn.awaiting_model:  # a silent server cannot be hurried; what it sends later is dropped
            work.join(_STOP_SECONDS)


def _new_messages(update: dict[str, Any]) -> Iterator[AIMessage | ToolMessage]:
    for changes in update.values():
        for change in changes if isinstance(changes, list) else [changes]:
            given = (change or {}).get("messages")
            for message in given if isinstance(given, list) else [given]:
                if isinstance(message, AIMessage | ToolMessage):
                    yield message


def _unfinished(agent: Any, config: dict[str, Any]) -> list[tuple[str, str]]:
    """Closes a question that got no reply, or the model would take it up again along with the next."""
    messages = agent.get_state(config).values.get("messages") if agent.checkpointer else None
    return [("ai", "(I was stopped before I replied.)")] if messages and messages[-1].type == "human" else []


class _Stopped(BaseException):
    """Unwinds the graph past every `except Exception`."""


class _Turn(BaseCallbackHandler):
    """Runs the graph on a thread of its own, and turns what happens there into events."""

    raise_error = True

    def __init__(self, asks: bool) -> None:
        self.cancel = threading.Event()
        self.awaiting_model = False
        self.call_options = {
            "cancel": self.cancel,
            "on_output": lambda text: self._items.put(Output(text)),
            "approve": self._approve if asks else None,
        }
        self._items: queue.Queue[Event | BaseException | tuple[Approval, Future[bool | str]] | None] = (
            queue.Queue()
        )
        self._reply = self._shown = ""
        self._calls: dict[str | None, ToolCall] = {}
        self._announced: set[str | None] = set()
        self._reported = threading.Condition()

    def next(self) -> Event | BaseException | tuple[Approval, Future[bool | str]] | None:
        while True:
            try:
                return self._items.get(timeout=0.2)  # on Windows, Ctrl-C cannot break an endless wait
            except queue.Empty:
                continue

    def run(self, agent: Any, question: str, thread_id: str) -> None:
        config = {
            "configurable": {"thread_id": thread_id, "sandcell_turn": self},
            "callbacks": [self],
            "max_concurrency": 1,  # so that the events of two steps never mix
        }
        try:
            last = None
            opening = [*_unfinished(agent, config), ("user", question)]
            for update in agent.stream({"messages": opening}, config, stream_mode="updates"):
                if "__interrupt__" in update:
                    raise RuntimeError(
                        "The graph paused for input. Use run_turn(approve=...), or drive it yourself."
                    )
                for last in _new_messages(update):
                    with self._reported:
                        self._note(last)
                        self._reported.notify_all()
            if last is not None:
                lack = last.response_metadata.get("incomplete")
                self._items.put(Answer(last.text, complete=not lack, cut_off=lack == "length"))
        except BaseException as error:
            self._items.put(error)
        self._items.put(None)

    def _note(self, message: object) -> None:
        if isinstance(message, AIMessage):
            self._calls, self._announced = {call["id"]: call for call in message.tool_calls}, set()
        elif isinstance(message, ToolMessage) and message.tool_call_id in self._calls:
            self._announce(message.tool_call_id)
            call = self._calls.pop(message.tool_call_id)
            result = message.artifact if call["name"] in ("python", "terminal") and message.artifact else {}
            status = result.get("status", "ok" if message.status == "success" else "error")
            self._items.put(Step(call["name"], input_of(call), status, message.text, result.get("files", [])))

    def _announce(self, call_id: str | None) -> None:
        if call_id not in self._announced and (call := self._calls.get(call_id)):
            self._announced.add(call_id)
            self._items.put(Call(call["name"], input_of(call)))

    def _approve(self, approval: Approval) -> bool | str:
        answer: Future[bool | str] = Future()
        self._items.put((approval, answer))
        while not answer.done():
            if self.cancel.wait(0.02):
                return False
        return answer.result()

    def _stop_if_cancelled(self) -> None:
        if self.cancel.is_set():
            raise _Stopped

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self._stop_if_cancelled()
        self.awaiting_model, self._reply, self._shown = True, "", ""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        self._stop_if_cancelled()
        self._reply += chunk.text if chunk else token
        prose = prose_so_far(self._reply).rstrip()
        if len(prose) > len(self._shown) and prose.startswith(self._shown):
            self._items.put(Text(prose[len(self._shown) :]))
            self._shown = prose

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        self.awaiting_model = False
        self._stop_if_cancelled()

    def on_tool_start(self, *args: Any, tool_call_id: str | None = None, **kwargs: Any) -> None:
        if tool_call_id in self._calls:  # the graph reports a result while the next call is already starting
            with self._reported:
                self._reported.wait_for(lambda: self._announced.isdisjoint(self._calls), _STOP_SECONDS)
        self._stop_if_cancelled()
        self._announce(tool_call_id)

    # LangChain streams a model's reply only to handlers that have these two methods.
    def tap_output_iter(self, run_id: object, output: Iterator[Any]) -> Iterator[Any]:
        return output

    def tap_output_aiter(self, run_id: object, output: Any) -> Any:
        return output
