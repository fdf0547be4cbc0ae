"""Puts a client's uploads and downloads in the audit log: each file once, however many pieces it has."""

from collections.abc import Callable
from typing import Literal

from ...box import Sandbox
from ...wire import messages as wire

_Tool = Literal["upload", "download"]
_FILES_FOLLOWED = 64


class TransferLog:
    """Follows the pieces that one client asks for. One that continues no other begins a transfer."""

    def __init__(self) -> None:
        self._next_offsets: dict[tuple[_Tool, str], int] = {}

    def serve(self, box: Sandbox, request: wire.Message, forward: Callable[[], wire.Message]) -> wire.Message:
        """Logs the files that a request begins to move, if any, and forwards it. Raises AuditFailed."""
        tool, pieces = _pieces_of(request)
        if len(self._next_offsets) > _FILES_FOLLOWED:
            self._next_offsets = dict(list(self._next_offsets.items())[-_FILES_FOLLOWED // 2 :])
        offsets = self._next_offsets
        begun = [
            piece.path
            for piece in pieces
            if offsets.pop((tool, piece.path), None) != piece.offset or not piece.offset
        ]
        if begun:
            with box.core.rules.audit.record_transfer(box.backend, tool, dict.fromkeys(begun)) as log:
                if isinstance(reply := forward(), wire.Failed):
                    log("error")
        else:
            reply = forward()
        for piece in pieces:  # only now, so that no file goes on after its line could not be written
            offsets[tool, piece.path] = piece.offset + piece.size
        return reply


def _pieces_of(request: wire.Message) -> tuple[_Tool, list[wire.Piece]]:
    match request:
        case wire.WriteFiles():
            return "upload", [piece for piece in request.pieces if not piece.is_folder]
        case wire.ReadPieces():
            return "download", list(request.pieces)
        case wire.ReadFile() if request.size:
            return "download", [wire.Piece(path=request.path, offset=request.offset, size=request.size)]
    return "download", []
