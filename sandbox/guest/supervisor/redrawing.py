"""Output as a terminal would leave it. Loaded when some output goes back to the start of a line."""

import re
from collections.abc import Callable

_MOVES = re.compile(r"(\n|\r+|\x1b\[[012]?K|\x1b\[\d?A)")
_UNFINISHED = re.compile(r"\x1b(\[\d?)?\Z")
_OPEN_LINES = 20  # how far up a bar can go to redraw itself


class RedrawnLines:
    """Applies carriage returns and cursor moves, and gives each line to `keep` once nothing can redraw it."""

    def __init__(self, keep: Callable[[str], object], width: int) -> None:
        self._keep = keep
        self._width = width
        self._lines = [""]
        self._row = 0
        self._column = 0
        self._held = ""
        self._returned = False
        self.redraws = 0

    def write(self, text: str) -> None:
        text = (self._held + text).replace("\r\n", "\n")
        self._held = ""
        if unfinished := _UNFINISHED.search(text[-3:]):
            text = text[: -len(unfinished[0])]
            self._held = unfinished[0]
        is_plain = "\r" not in text and "\x1b" not in text and self._row == len(self._lines) - 1
        if is_plain and text.count("\n") > _OPEN_LINES + 1:  # a flood of lines passes in one piece
            first, _, rest = text.partition("\n")
            middle, *last = rest.rsplit("\n", _OPEN_LINES)
            self._put(first)
            self._keep("\n".join([*self._lines, middle, ""]))
            self._lines = [""]
            self._row = 0
            self._column = 0
            self._returned = False
            text = "\n".join(last)
        for index, piece in enumerate(_MOVES.split(text)):
            if index % 2:
                self._move(piece)
            else:
                self._put(piece)

    def finish(self) -> None:
        self._keep("\n".join(self._lines) + self._held)

    def _put(self, text: str) -> None:
        if not text:
            return
        line = self._lines[self._row]
        start = self._column
        if self._returned:
            self.redraws += 1
        self._returned = False
        self._column = start + len(text)
        self._lines[self._row] = line[:start].ljust(start) + text + line[self._column :]
        if self._column > self._width:  # a terminal would have wrapped it, out of reach
            self._keep("\n".join(self._lines))
            self._lines = [""]
            self._row = 0
            self._column = 0

    def _move(self, move: str) -> None:
        line = self._lines[self._row]
        if move[0] == "\r":
            self._column = 0
            self._returned = True
        elif move == "\n":
            self._row = self._row + 1
            self._column = 0
            self._returned = False
            if self._row == len(self._lines):
                self._lines.append("")
            if len(self._lines) > _OPEN_LINES:
                self._keep(self._lines.pop(0) + "\n")
                self._row -= 1
        elif move[-1] == "A":
            self._row = max(self._row - int(move[2:-1] or 1), 0)
        elif move[2] == "1":
            self._lines[self._row] = " " * self._column + line[self._column :]
        else:
            self._lines[self._row] = "" if move[2] == "2" else line[: self._column]
