"""The conversation as a model is shown it: valid, within its context, and as plain text if need be."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolCall, ToolMessage

from ..models.errors import ModelError
from .prompt import language_reminder, observed

ASIDE = "sandcell_aside"  # the id of a user-role message that the user did not write
_FENCED = {"python": ("python", "code"), "terminal": ("bash", "command")}
_IMAGE_TOKENS = 800


def turn_start(messages: Sequence[AnyMessage]) -> int:
    """The index of the user's latest message."""
    asked = (
        i for i, message in enumerate(messages) if isinstance(message, HumanMessage) and message.id != ASIDE
    )
    return max(asked, default=0)


def steps_of_turn(messages: Sequence[AnyMessage]) -> list[tuple[ToolCall, ToolMessage]]:
    """Each call since the user's latest message that has its result."""
    calls: dict[str | None, ToolCall] = {}
    steps = []
    for message in messages[turn_start(messages) :]:
        if isinstance(message, AIMessage):
            calls = {call["id"]: call for call in message.tool_calls}
        elif isinstance(message, ToolMessage) and message.tool_call_id in calls:
            steps.append((calls[message.tool_call_id], message))
    return steps


def input_of(call: ToolCall) -> str:
    """The code or command, or else the arguments as JSON."""
    _, argument = _FENCED.get(call["name"], ("", ""))
    text = call["args"].get(argument)
    return text if isinstance(text, str) else json.dumps(call["args"], ensure_ascii=False, default=str)


def result_for(call: ToolCall, error: str) -> ToolMessage:
    return ToolMessage(error, tool_call_id=call["id"], name=call["name"], status="error")


def paired(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Every call followed by its result, in the calls' order. Servers refuse what a Ctrl-C leaves behind."""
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


def as_text(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """For a model with no tool calling. However it wrote a call, it sees the form that it was asked for."""
    plain: list[AnyMessage] = []
    reminder = ""
    for message in messages:
        if isinstance(message, HumanMessage) and message.id != ASIDE:
            reminder = language_reminder(message.text)
        if isinstance(message, AIMessage):
            unread = message.response_metadata.get("unread")
            calls = [] if unread else [_written(call) for call in message.tool_calls]
            message = AIMessage("\n".join(filter(None, [message.text, *calls])) or "...")
        elif isinstance(message, ToolMessage):
            facts = message.artifact if message.name in _FENCED else None
            message = HumanMessage(observed(message.text, message.status == "error", facts) + reminder)
        if plain and plain[-1].type == message.type == "human":  # many chat templates demand alternation
            message = prefixed(message, plain.pop().text)
        plain.append(message)
    return plain


def prefixed(message: AnyMessage, text: str) -> AnyMessage:
    content = message.content
    joined = (
        f"{text}\n\n{content}" if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    )
    return message.model_copy(update={"content": joined})


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-limit // 2 :]}"


def estimate_tokens(text: str) -> int:
    """On the high side: a digit or a Chinese character is often a token of its own."""
    dense = len(re.findall(r"[^A-Za-z\s]", text))
    return dense + (len(text) - dense) // 4


def size_of(messages: Sequence[AnyMessage], count: Callable[[str], int] = estimate_tokens) -> int:
    total = 0
    for message in messages:
        calls: list[Any] = getattr(message, "tool_calls", [])
        total += 8 + count(message.text) + sum(10 + count(input_of(call)) for call in calls)
        total += _IMAGE_TOKENS * sum(block["type"] == "image" for block in message.content_blocks)
    return total


def trimmed(messages: Sequence[AnyMessage], budget: int, count: Callable[[str], int]) -> list[AnyMessage]:
    """Drops old turns, then shortens this turn's results, then drops its oldest steps. The question stays."""
    start = turn_start(messages)
    turn = list(messages[start:])
    limit = 8000
    while size_of(turn, count) > budget and limit > 200:
        turn = [
            m.model_copy(update={"content": shortened(m.text, limit)}) if isinstance(m, ToolMessage) else m
            for m in messages[start:]
        ]
        limit //= 2
    while (size := size_of(turn, count)) > budget:
        replies = [i for i, message in enumerate(turn) if isinstance(message, AIMessage)]
        if len(replies) < 2:
            raise ModelError(
                f"The question needs about {size:,} tokens, and the model's context has room for "
                f"{max(budget, 0):,}. Share long text as a file, or use a model with a larger context."
            )
        del turn[replies[0] : replies[1]]
    first = start
    for index in reversed(range(start)):
        size += size_of([messages[index]], count)
        if size > budget:
            break
        if index == 0 or isinstance(messages[index], HumanMessage):
            first = index
    return [*messages[first:start], *turn]


def _written(call: ToolCall) -> str:
    if call["name"] not in _FENCED:
        return f"Action: {call['name']}\nAction Input: {input_of(call)}"
    return f"```{_FENCED[call['name']][0]}\n{input_of(call)}\n```"
