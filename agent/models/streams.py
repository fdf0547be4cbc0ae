"""Detects a stream that broke off and a call with half its JSON, both of which LangChain lets pass."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

BROKE_OFF = "the reply broke off before its end"
_ENDINGS = ("finish_reason", "stop_reason", "done_reason", "status")


class StreamCheckMixin(BaseChatModel):
    """Checks how each stream ended. It goes before a provider's class among the bases."""

    key_variable: str = ""
    url_variable: str = ""
    """What a ModelError tells the user to check."""

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        pieces = []
        for piece in super()._stream(*args, **kwargs):
            pieces.append(piece)
            yield piece
        yield from _check_ending(pieces)

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        pieces = []
        async for piece in super()._astream(*args, **kwargs):
            pieces.append(piece)
            yield piece
        for mark in _check_ending(pieces):
            yield mark


def _check_ending(pieces: list[ChatGenerationChunk]) -> Iterator[ChatGenerationChunk]:
    whole: Any = AIMessageChunk(content="") + [piece.message for piece in pieces]
    facts = [whole.response_metadata, *(piece.generation_info or {} for piece in pieces)]
    if not all(is_json(call["args"] or "{}") for call in whole.tool_call_chunks):
        yield ChatGenerationChunk(message=AIMessageChunk(content="", response_metadata={"broken_call": True}))
    elif any(map(is_blocked, facts)):
        return
    elif not any(each.get(key) not in (None, "", "in_progress") for each in facts for key in _ENDINGS):
        raise EOFError(BROKE_OFF)


def is_blocked(facts: Mapping[str, Any]) -> bool:
    """Says whether a reply's metadata tells of a filter, as Gemini's and the Responses API's can."""
    feedback = facts.get("prompt_feedback") or {}
    details = facts.get("incomplete_details") or {}
    return bool(feedback.get("block_reason")) or details.get("reason") == "content_filter"


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
