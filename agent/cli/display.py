"""Shows a turn as it happens. All that a model or the sandbox wrote is drawn as text, never as markup."""

import re
from typing import TextIO

from rich.console import Console
from rich.status import Status
from rich.text import Text

from sandbox.text import printable

from ..pace import Pace
from .report import unseen_lines

LEXERS = {"python": "python", "terminal": "bash"}
# Fillers and variation selectors: Python takes them in names, but they draw nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


class PlainConsole(Console):
    """A console that prints text as it is, with no markup."""

    def __init__(self, stream: TextIO) -> None:
        # Soft wrapping leaves long lines to the terminal, so nothing is cropped and copies stay whole.
        super().__init__(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError

    def code(self, tool: str, source: str, title: str) -> None:
        """Prints numbered, highlighted code, with invisible characters spelled out in reverse video."""
        from rich.syntax import Syntax  # Not before it is needed, as the first request would wait for it.

        # Python ends a line at a lone carriage return, so what follows must not look like a comment.
        lines = re.findall(r"[^\r\n]*\r(?!\n)|[^\n]*\n|[^\n]+", source)
        visible = "\n".join(spelled_out(line.removesuffix("\n")) for line in lines)
        text = Syntax("", LEXERS.get(tool, "text"), theme="ansi_dark", tab_size=8).highlight(visible)
        text.highlight_words(
            {spelled_out(char) for char in set(source) if is_invisible(char)} or ["\0"], "reverse"
        )
        self.print(Text(printable(title), "bold cyan"))
        for number, line in enumerate(text.split("\n"), 1):
            self.print(Text.assemble((f"{number:>3} ", "dim"), line))


def is_invisible(char: str) -> bool:
    return (not char.isprintable() and char not in "\n\t") or bool(_BLANK.match(char))


def spelled_out(line: str) -> str:
    if line.isprintable() and not _BLANK.search(line):
        return line
    return "".join(ascii(char)[1:-1] if is_invisible(char) else char for char in line)


class TurnView:
    """Draws one turn: the model's prose, each call, and its output behind a bar."""

    def __init__(self, screen: PlainConsole, markdown: bool) -> None:
        self._screen = screen
        self._markdown = markdown
        self._block = ""  # Markdown that may still grow, and so is not drawn yet.
        self._after_block = False
        self._pace = Pace()
        self._spinner: Status | None = None
        self._prose = ""  # Since the last call.
        self._output = ""  # Of the running call.
        self._mid_line = False

    def wait(self, activity: str) -> None:
        self.end_line()
        self._spin(Text(f"{activity} (Ctrl-C stops it)", "dim"))

    def end_line(self) -> None:
        """Draws what is pending, and leaves the cursor at the start of an empty line."""
        self._stop_spinning()
        block = self._block
        self._block = ""
        self._draw(block)
        if self._mid_line:
            self._mid_line = False
            self._screen.print()

    def prose(self, text: str) -> None:
        if not self._prose:
            text = text.lstrip()
        self._prose += text
        self._say(text)

    def next_try(self, number: int, most: int) -> None:
        self.end_line()
        self._screen.print(Text(f"try {number} of up to {most}", "bold magenta"))

    def call(self, tool: str, source: str) -> None:
        self.end_line()
        self._prose = self._output = ""
        self._after_block = False
        self._screen.code(tool, source, tool)

    def output(self, text: str) -> None:
        self._output += text
        self._write(text, gutter="  │ ")

    def step(self, status: str, observation: str, cut: int | None) -> None:
        self.end_line()
        self._write(
            "".join(f"{line}\n" for line in unseen_lines(observation, cut, self._output)), gutter="  │ "
        )
        if status != "ok":
            self._screen.print(Text(f"  └ {printable(status).replace('_', ' ')}", "red"))
        self._screen.print()

    def answer(self, text: str) -> None:
        self.end_line()
        shown = self._prose.strip()
        text = text.strip()
        if not shown.endswith(text):  # one that was cut off ends in a note that was not streamed
            self._say(text.removeprefix(shown).strip() + "\n")

    def _spin(self, text: Text) -> None:
        if self._spinner:
            self._spinner.update(text)
        elif self._screen.is_terminal:
            self._spinner = self._screen.status(text)
            self._spinner.start()

    def _stop_spinning(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None  # Started again, it would erase as many lines as it last took.

    def _say(self, text: str) -> None:
        if not self._markdown:
            return self._write(text, gutter="")
        from .markdown import split_finished

        self._block += text
        if self._pace.is_due:
            with self._pace.working():
                finished, self._block = split_finished(self._block)
            self._draw(finished)
        # Until it can be drawn, the end of the block shows as it is written.
        self._spin(Text("\n".join(printable(self._block[-300:]).split("\n")[-5:])))

    def _draw(self, markdown: str) -> None:
        if markdown.strip():
            from .markdown import print_markdown

            self._stop_spinning()
            if self._after_block:
                self._screen.print()
            print_markdown(self._screen, markdown)
            self._after_block = True

    def _write(self, text: str, gutter: str) -> None:
        drawn = Text()
        for piece in printable(text).splitlines(keepends=True):
            self._stop_spinning()
            drawn.append("" if self._mid_line else gutter, "dim").append(piece)
            self._mid_line = not piece.endswith("\n")
        self._screen.print(drawn, end="")
