"""The conversation as a model is shown it.

How a message is shown depends only on that message and those before it, so each request extends the last.
Signed reasoning and prompt caches rest on that.
"""

import itertools
import json
from collections import Counter
from collections.abc import Sequence

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolCall, ToolMessage

from sandbox.descriptions.figures import stored
from sandbox.host.job_commands import job_use

from .messages import EMPTY_REPLY, MessageNotes, joined, notes_of, prefixed, result_for, rewritten, suffixed
from .prompt import LAST_CHANCE, language_reminder, observed

ASIDE = "sandcell_aside"  # the id of a message that is shown to the model, and is not in the conversation
_FENCED = {"python": ("python", "code"), "terminal": ("bash", "command")}
_OF_A_STEP = frozenset([AIMessage, ToolMessage])
_NO_REPLY = "(I was stopped before I replied.)"
_REPEATED = "[sandcell] You repeated a call. If its result answers the question, give the final answer."
_FAILED_AGAIN = "[sandcell] You repeated a call that already failed. Try a different way, or say why not."


def is_question(message: AnyMessage) -> bool:
    return isinstance(message, HumanMessage) and message.id != ASIDE


def turn_start(messages: Sequence[AnyMessage]) -> int:
    """Returns the index of the user's latest message."""
    for index in reversed(range(len(messages))):
        # In a long turn this runs over every step, and `isinstance` is slow on a pydantic model.
        if type(messages[index]) not in _OF_A_STEP and is_question(messages[index]):
            return index
    return 0


def count_replies(messages: Sequence[AnyMessage]) -> int:
    return sum(n for kind, n in Counter(map(type, messages)).items() if issubclass(kind, AIMessage))


def question_text(question: AnyMessage) -> str:
    """Returns the user's own words, without what `briefed` put before them."""
    return question.text.removeprefix(notes_of(question).get("preface", "")).lstrip("\n")


def told_in(messages: Sequence[AnyMessage]) -> MessageNotes:
    """Returns the latest date and files that the questions' prefaces give."""
    told = MessageNotes()
    for question in filter(is_question, messages):
        told |= notes_of(question)
    return told


def input_of(call: ToolCall) -> str:
    """Returns the code or command, or else the arguments as JSON."""
    _, argument = _FENCED.get(call["name"], ("", ""))
    text = call["args"].get(argument)
    return text if isinstance(text, str) else json.dumps(call["args"], ensure_ascii=False, default=str)


def paired(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Puts each call's result after it, and makes up those that a Ctrl-C left out, as servers demand."""
    backwards: list[AnyMessage] = []
    results: dict[str | None, ToolMessage] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] = message
            continue
        if isinstance(message, AIMessage):
            for call in reversed(message.tool_calls):
                backwards.append(
                    results.get(call["id"]) or result_for(call, "Interrupted before it finished.")
                )
            results = {}
        backwards.append(message)
    return backwards[::-1]


def briefed(messages: Sequence[AnyMessage], with_figures: bool) -> list[AnyMessage]:
    """Puts each question's preface before it, and each step's figures after it."""
    shown: list[AnyMessage] = []
    figures: list[str] = []
    whole = paired(as_written(messages))
    for after, message in enumerate(whole, 1):
        notes = notes_of(message)
        following = whole[after] if after < len(whole) else None
        shown.append(prefixed(message, notes.get("preface", "")))
        figures += notes.get("figures", []) if with_figures else []
        if figures and not isinstance(following, ToolMessage):  # few servers take a picture in a result
            images = list(map(_block_for, figures))
            shown.append(HumanMessage(joined("The figures that the last step made:", images), id=ASIDE))
            figures = []
        if notes.get("opens_run"):
            unanswered = itertools.takewhile(is_question, (whole[i] for i in range(after, len(whole))))
            if any(notes_of(later).get("opens_run") for later in unanswered):
                shown.append(AIMessage(_NO_REPLY, id=ASIDE))  # or the model would take it up again
    return shown


def as_written(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Puts the model's own command back in place of each snippet that Sandcell wrote for one.

    Such a snippet holds a file's text, which the model must not get from a call that was declined.
    """
    shown: list[AnyMessage] = []
    commands: dict[str, str] = {}
    for message in messages:
        if isinstance(message, AIMessage) and (commands := notes_of(message).get("commands", {})):
            calls: list[ToolCall] = [
                {**call, "name": "terminal", "args": {"command": command}}
                if (command := commands.get(call["id"] or ""))
                else call
                for call in message.tool_calls
            ]
            message = rewritten(message, calls)
        elif commands and isinstance(message, ToolMessage) and message.tool_call_id in commands:
            message = message.model_copy(update={"name": "terminal"})
        shown.append(message)
    return shown


def _block_for(figure: str) -> dict[str, str]:
    if picture := stored(figure):
        return {"type": "image", "base64": picture.base64, "mime_type": picture.kind}
    return {"type": "text", "text": "[sandcell] This one is too large to show."}


class StepNotes:
    """Adds a note after each call that was made before in its turn, and after a turn's last step."""

    def __init__(self, max_steps: int) -> None:
        self.shown: list[AnyMessage] = []
        self._max_steps = max_steps
        self._steps = 0
        self._calls: dict[str | None, ToolCall] = {}
        self._outcomes: set[tuple[str, str, str | None]] = set()

    def add(self, message: AnyMessage) -> None:
        if is_question(message):
            self._outcomes = set()
            self._steps = 0
        elif isinstance(message, AIMessage):
            self._calls = {call["id"]: call for call in message.tool_calls}
            self._steps = self._steps + 1
        elif isinstance(message, ToolMessage) and (call := self._calls.pop(message.tool_call_id, None)):
            failed = message.status == "error"
            # A call that could not be read has no arguments, and is told apart by its correction.
            outcome = call["name"], input_of(call), None if failed and call["args"] else message.text
            is_waiting = not failed and job_use(input_of(call))  # which has to be repeated
            if outcome in self._outcomes and not is_waiting:
                message = suffixed(message, _FAILED_AGAIN if failed else _REPEATED)
            self._outcomes.add(outcome)
            if self._steps == self._max_steps and not self._calls:
                message = suffixed(message, LAST_CHANCE)
        self.shown.append(message)


class NativeForm:
    """The messages for a model with tool calling.

    A reply that could not be read is corrected in words, as providers check the signature of a call.
    The cells that a question may mean are a guess, and such a model can look for itself.
    """

    def __init__(self) -> None:
        self.shown: list[AnyMessage] = []
        self._unread = False

    def add(self, message: AnyMessage) -> None:
        if isinstance(message, AIMessage):
            self._unread = notes_of(message).get("unread", False)
            if self._unread:
                message = rewritten(message, [], message.text or EMPTY_REPLY)
        elif isinstance(message, ToolMessage) and self._unread:
            message = HumanMessage(message.content, id=ASIDE)
        elif cells := notes_of(message).get("cells"):
            message = _without_line(message, cells)
        self.shown.append(message)


def _without_line(question: AnyMessage, line: str) -> AnyMessage:
    """Returns the question without the last line of its preface."""

    def cut(text: str) -> str:
        before, found, after = text.partition(line)
        return (before.removesuffix("\n") + after).lstrip("\n") if found else text

    if isinstance(question.content, str):
        return question.model_copy(update={"content": cut(question.content)})
    blocks = [
        {**block, "text": cut(block["text"])} if isinstance(block, dict) and "text" in block else block
        for block in question.content
    ]
    kept = [block for block in blocks if isinstance(block, str) or block.get("text") != ""]
    return question.model_copy(update={"content": kept})


class TextForm:
    """The messages for a model with no tool calling. Each call is shown in the form that was asked for."""

    def __init__(self) -> None:
        self.shown: list[AnyMessage] = []
        self._reminder = ""
        self._observing = False

    def add(self, message: AnyMessage) -> None:
        shown = self.shown
        if is_question(message):
            if self._observing:  # joining it to the observation would change a message that was sent
                shown.append(AIMessage(_NO_REPLY))
            self._reminder = language_reminder(question_text(message))
            self._observing = False
        elif isinstance(message, AIMessage):
            calls = [] if notes_of(message).get("unread") else map(_written, message.tool_calls)
            text = "\n".join(filter(None, [message.text, *calls])) or EMPTY_REPLY
            message = rewritten(message, [], text)
            self._observing = False
        elif isinstance(message, ToolMessage):
            facts = message.artifact if message.name in _FENCED else None
            message = HumanMessage(observed(message.text, message.status == "error", facts) + self._reminder)
            self._observing = True
        if shown and shown[-1].type == message.type == "human":  # many chat templates demand alternation
            message = HumanMessage(joined(shown.pop().content, message.content))
        shown.append(message)


def _written(call: ToolCall) -> str:
    if call["name"] not in _FENCED:
        return f"Action: {call['name']}\nAction Input: {input_of(call)}"
    return f"```{_FENCED[call['name']][0]}\n{input_of(call)}\n```"
