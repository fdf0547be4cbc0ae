"""Puts together a chat completion's calls, and the fields that its provider wants back.

LangChain joins the pieces of calls by their index alone, which many servers leave out or repeat.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from .streams import is_json

OWN_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_STANDARD = ("id", "index", "type", "function")


@dataclass
class StreamedCall:
    """A tool call, or a piece of one, as a server sent it."""

    id: str | None = None
    index: object = None
    name: str = ""
    arguments: str = ""
    own_fields: dict[str, Any] = field(default_factory=dict)  # such as Gemini's thought signature

    @classmethod
    def of(cls, raw: Any) -> "StreamedCall":
        raw = raw if isinstance(raw, dict) else {}
        function = raw["function"] if isinstance(raw.get("function"), dict) else {}
        given = function.get("arguments")
        return cls(
            str(raw["id"]) if raw.get("id") else None,
            raw.get("index"),
            str(function.get("name") or ""),
            given if isinstance(given, str) else "" if given is None else json.dumps(given),
            {key: value for key, value in raw.items() if key not in _STANDARD and value is not None},
        )

    def checked_arguments(self) -> str:
        """Returns the arguments. A call with no name gets text that is no JSON, so it counts as malformed."""
        return self.arguments if self.name else "no function"

    def ends_before(self, piece: "StreamedCall") -> bool:
        opens = piece.arguments.lstrip().startswith("{")
        renamed = piece.name and self.name and piece.name != self.name
        if piece.id and self.id and piece.id != self.id:  # some servers give each piece an id of its own
            return bool(renamed or is_json(self.arguments) or (piece.name and (opens or not piece.arguments)))
        if is_json(self.arguments):
            return bool(renamed or (opens and not self.is_restated_by(piece)))
        return bool(renamed and self.arguments)

    def is_restated_by(self, piece: "StreamedCall") -> bool:
        """Says whether the piece replaces the arguments: some servers start with `{}`, or repeat a call."""
        is_same = piece.id and piece.id == self.id and piece.arguments == self.arguments
        return bool(
            is_same or (self.arguments == "{}" and piece.arguments.startswith("{") and not piece.name)
        )


class AssembledReply:
    """A reply's calls and its provider's own fields, put together from the pieces that came."""

    def __init__(self) -> None:
        self.calls: list[StreamedCall] = []
        self.own_fields: dict[str, Any] = {}

    def add_whole(self, message: dict[str, Any]) -> None:
        self.own_fields = {name: message[name] for name in OWN_FIELDS if message.get(name) is not None}
        self.calls = [StreamedCall.of(raw) for raw in message.get("tool_calls") or []]

    def add_delta(self, delta: dict[str, Any]) -> None:
        for name in OWN_FIELDS:
            value = delta.get(name)
            earlier = self.own_fields.get(name)
            if isinstance(value, list):
                self.own_fields[name] = _joined([*(earlier or []), *value])
            elif value is not None:
                self.own_fields[name] = (earlier or "") + value if isinstance(value, str) else value
        for raw in delta.get("tool_calls") or []:
            self._add_piece(StreamedCall.of(raw))

    def _add_piece(self, piece: StreamedCall) -> None:
        same_place = [call for call in self.calls if piece.index in (None, call.index)]
        same_id = [call for call in same_place if piece.id and call.id == piece.id]
        call = next(reversed(same_id or same_place), None)
        if not call and self.calls and not piece.name and not is_json(self.calls[-1].arguments):
            call = self.calls[-1]  # the index counts pieces, not calls
        if not call or call.ends_before(piece):
            if call and not piece.id:
                piece.name = piece.name or call.name
            self.calls.append(piece)
            return
        call.id = call.id or piece.id
        if piece.name != call.name:
            call.name += piece.name
        call.arguments = piece.arguments if call.is_restated_by(piece) else call.arguments + piece.arguments
        call.own_fields |= piece.own_fields

    def kept(self) -> dict[str, Any]:
        """Returns the fields to keep in `additional_kwargs`, where `reasoning` has another meaning."""
        kept = {"own_fields": self.own_fields} if self.own_fields else {}
        reasoning = self.own_fields.get("reasoning_content") or self.own_fields.get("reasoning")
        of_calls = [call.own_fields for call in self.calls]
        return {
            **kept,
            **({"reasoning_content": reasoning} if isinstance(reasoning, str) else {}),
            **({"own_fields_of_calls": of_calls} if any(of_calls) else {}),
        }


def restore(sent: dict[str, Any], kept: dict[str, Any]) -> None:
    """Gives a message its provider's own fields back. Calls go by position, as ids may be replaced."""
    if "own_fields" in kept:
        sent.update(kept["own_fields"])
    elif "reasoning_content" in kept:
        sent["reasoning_content"] = kept["reasoning_content"]
    for call, own in zip(sent.get("tool_calls", []), kept.get("own_fields_of_calls", []), strict=False):
        call.update(own)


def _joined(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the pieces of each block of reasoning, as OpenRouter signs a block as a whole."""
    blocks: list[dict[str, Any]] = []
    for piece in details:
        last = blocks[-1] if blocks else {"data": ""}
        if "data" in last or any(last.get(key) != piece.get(key) for key in ("type", "index")):
            blocks.append(dict(piece))
            continue
        for key, value in piece.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
    return blocks
