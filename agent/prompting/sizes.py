"""Estimates how much of a model's context a text takes, and shortens texts to fit."""

import re
from collections.abc import Callable, Sequence

from langchain_core.messages import AIMessage, AnyMessage

from .history import input_of

Count = Callable[[str], int]
_IMAGE_TOKENS = 800
_SPARSE = re.compile(r"[A-Za-z\s]+")


def estimate_tokens(text: str) -> int:
    """Estimates on the high side, as a digit or a Chinese character is often a token of its own."""
    dense = len(_SPARSE.sub("", text))
    return dense + (len(text) - dense) // 4


def size_of(messages: Sequence[AnyMessage], count: Count = estimate_tokens) -> int:
    total = 0
    for message in messages:
        total += 8 + count(message.text)
        if isinstance(message, AIMessage):
            total += sum(10 + count(input_of(call)) for call in message.tool_calls)
        is_plain = isinstance(message.content, str) and not message.additional_kwargs
        for block in [] if is_plain else message.content_blocks:  # which takes longer than all the rest
            if block["type"] == "image":
                total += _IMAGE_TOKENS
            elif block["type"] == "reasoning":
                total += count(block.get("reasoning", ""))
    return total


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-limit // 2 :]}"


def within(text: str, tokens: int, count: Count) -> str:
    """Returns the text, with as much of its middle left out as it takes to fit."""
    limit = len(text)
    while limit > 20 and (size := count(shortened(text, limit))) > tokens:
        limit = min(limit * tokens // size, limit * 9 // 10)
    return shortened(text, limit) if limit > 20 or count(text) <= tokens else ""
