"""One turn of an agent as a stream of small events, for a user interface."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall, ToolMessage
from langgraph.config import get_stream_writer

from sandbox import Approval
from sandbox.approval import Approver

from .pace import Pace
from .prompting.history import input_of
from .prompting.messages import notes_of
from .prompting.portable import sendable
from .protocol.replies import prose_so_far
from .sessions.background import in_background
from .sessions.control import CONTROL_KEY, TurnCancelled, TurnControl
from .sessions.ordering import TOOL_NAMES
from .tries.progress import TriesOutcome


@dataclass(frozen=True)
class PromptRead:
    """The embedded model has read `done` of the `total` tokens that are new to it."""

    done: int
    total: int


@dataclass(frozen=True)
class Try:
    """The second or a later try at the question starts, from the same variables and files as the first."""

    number: int
    most: int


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
    """A step that has ended, with its result."""

    tool: str
    input: str
    status: str
    observation: str
    files: list[str] = field(default_factory=list)
    cut: int | None = None  # where the observation's first line about a gap starts
    result: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the Result's fields


@dataclass(frozen=True)
class Answer:
    """The whole answer, whether or not it was streamed. Not `complete` at the step limit, or if cut off."""

    text: str
    complete: bool = True
    cut_off: bool = False
    tries: TriesOutcome | None = None  # None unless the agent was given several


Event = Try | PromptRead | Text | Call | Output | Step | Answer
_STOP_SECONDS = 10


def run_turn(
    agent: Any, question: str, thread_id: str = "default", *, approve: Approver | None = None
) -> Generator[Event, None, None]:
    """Asks one question. Each Call is followed by its Output and its Step; the last event is the Answer.

    `approve` is called on the thread that iterates. Ctrl-C, an exception in `approve`, or closing the
    iterator stops the running step and leaves the conversation fit for the next turn.
    """
    turn = _Turn(asks=approve is not None)
    work = in_background(lambda: turn.run(agent, question, thread_id))
    try:
        while (item := turn.next()) is not None:
            if isinstance(item, _PendingApproval):
                assert approve
                item.answer.set_result(approve(item.approval))
            else:
                yield item
        work.result()
    finally:
        turn.control.cancel.set()
        wait([work], _STOP_SECONDS)


@dataclass(frozen=True)
class _PendingApproval:
    approval: Approval
    answer: Future[bool | str] = field(default_factory=Future)


class _Turn:
    """Reads the graph's stream on a thread of its own, so that the graph can be stopped in mid-step."""

    def __init__(self, asks: bool) -> None:
        self.control = TurnControl(approve=self._approve if asks else None)
        self._items: queue.Queue[Event | _PendingApproval | None] = queue.Queue()
        self._pieces: list[str] = []  # of the reply that is being written
        self._shown = ""
        self._pace = Pace()
        self._calls: dict[str | None, ToolCall] = {}
        self._announced: set[str | None] = set()
        self._last: AIMessage | ToolMessage | None = None

    def next(self) -> Event | _PendingApproval | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._items.get(timeout=0.2)  # on Windows, Ctrl-C cannot break an endless wait

    def run(self, agent: Any, question: str, thread_id: str) -> None:
        config = {
            "configurable": {"thread_id": thread_id, CONTROL_KEY: self.control},
            "callbacks": [_StopWhenCancelled(self.control.cancel)],
            "max_concurrency": 1,  # so that the events of two steps never mix
        }
        read = {"messages": self._token, "tools": self._tool, "custom": self._custom, "updates": self._update}
        try:
            for mode, data in agent.stream(
                {"messages": [("user", question)]}, config, stream_mode=list(read)
            ):
                read[mode](data)
            if self._last is not None:
                reason = self._last.response_metadata.get("incomplete")
                tries = self._last.response_metadata.get("tries")
                self._items.put(Answer(self._last.text, not reason, reason in ("length", "error"), tries))
        finally:
            self._items.put(None)

    def _token(self, data: Any) -> None:
        chunk, origin = data
        if not isinstance(chunk, AIMessageChunk) or origin.get("langgraph_node") != "model":
            return
        self._pieces.append(sendable(chunk.text))
        if chunk.chunk_position == "last":
            self._end_reply()
        elif self._pace.is_due:
            self._show_prose()

    def _show_prose(self) -> None:
        with self._pace.working():
            prose = prose_so_far("".join(self._pieces)).rstrip()
        if len(prose) > len(self._shown) and prose.startswith(self._shown):
            self._items.put(Text(prose[len(self._shown) :]))
            self._shown = prose

    def _end_reply(self) -> None:
        self._show_prose()
        self._pieces = []
        self._shown = ""
        self._pace = Pace()

    def _tool(self, data: Any) -> None:
        if data["event"] == "tool-started":
            self._announce(data["tool_call_id"])

    def _custom(self, data: Any) -> None:
        match data:
            case _PendingApproval():
                self._items.put(data)
            case {"type": "sandbox_output", "text": str(text)}:
                self._items.put(Output(text))
            case {"type": "sandbox_try", "number": int(number), "most": int(most)}:
                self._items.put(Try(number, most))
            case {"type": "model_reading", "done": int(done), "total": int(total)}:
                self._items.put(PromptRead(done, total))

    def _update(self, data: Any) -> None:
        if "__interrupt__" in data:
            raise RuntimeError("The graph paused for input. Use run_turn(approve=...), or drive it yourself.")
        messages = list(_new_messages(data))
        if messages and "tries" in messages[-1].response_metadata:
            del messages[:-1]  # the winner's steps come back with its answer, and have been told already
        for message in messages:
            self._last = message
            if isinstance(message, AIMessage):
                calls = [] if notes_of(message).get("structured") else message.tool_calls
                self._calls = {call["id"]: call for call in calls}
                self._announced = set()
                self._end_reply()
            elif message.tool_call_id in self._calls:
                self._announce(message.tool_call_id)
                self._items.put(_step(self._calls.pop(message.tool_call_id), message))

    def _announce(self, call_id: str | None) -> None:
        if call_id not in self._announced and (call := self._calls.get(call_id)):
            self._announced.add(call_id)
            self._items.put(Call(call["name"], input_of(call)))

    def _approve(self, approval: Approval) -> bool | str:
        self.control.has_asked = True
        get_stream_writer()(
            asking := _PendingApproval(approval)
        )  # through the stream, so that it follows its Call
        while not wait([asking.answer], 0.05).done:
            if self.control.cancel.is_set():
                return False
        return asking.answer.result()


def _new_messages(update: dict[str, Any]) -> Iterator[AIMessage | ToolMessage]:
    for changes in update.values():
        for change in changes if isinstance(changes, list) else [changes]:
            given = (change or {}).get("messages")
            for message in given if isinstance(given, list) else [given]:
                if isinstance(message, AIMessage | ToolMessage):
                    yield message


def _step(call: ToolCall, message: ToolMessage) -> Step:
    result = message.artifact if message.name in TOOL_NAMES and message.artifact else {}
    status = result.get("status", "ok" if message.status == "success" else "error")
    cut = result.get("cuts", {}).get("observation")
    if cut is not None:  # middleware may have put a note before the observation
        cut = start + cut if (start := message.text.find(result["observation"])) >= 0 else None
    return Step(call["name"], input_of(call), status, message.text, result.get("files", []), cut, result)


class _StopWhenCancelled(BaseCallbackHandler):
    """Once the turn is cancelled, no model goes on writing and no tool starts."""

    raise_error = True

    def __init__(self, cancel: threading.Event) -> None:
        self._cancel = cancel

    def _stop_if_cancelled(self, *args: Any, **kwargs: Any) -> None:
        if self._cancel.is_set():
            raise TurnCancelled

    on_chat_model_start = on_llm_new_token = on_tool_start = _stop_if_cancelled
