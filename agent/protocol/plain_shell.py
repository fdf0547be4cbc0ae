"""Reads a command line with the policy's parser, for what it would run. Nothing here allows anything."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sandbox.policy.checker import Checker
from sandbox.policy.commands import Assignment, Commands, Redirect
from sandbox.policy.script import BashScript
from sandbox.policy.syntax import Parser
from sandbox.policy.words import Part, Refusal, Word, plain_text


class PlainCommand(NamedTuple):
    joint: str  # what joins it to the one before: "", ";", "&&" or "|"
    words: list[str]
    input_text: str | None  # of a here-document or a here-string
    input_file: str | None


def plain_commands(text: str) -> list[PlainCommand]:
    """Lists the line's commands, if all their words are written out and all output goes to the screen.

    The list is empty for any other line, such as one with a variable, a glob, a loop or `> file`.
    """
    recorder = _Recorder()
    try:
        outline = Parser(text, recorder).whole()
    except (Refusal, UnicodeError):
        return []
    if not re.fullmatch(r"@(?:(?:;| &&| \|) @)*", outline):
        return []
    commands = []
    for joint, (words, given) in zip(outline.split("@")[:-1], recorder.found, strict=True):
        input_text = input_file = None
        if given and given.document:
            input_text = recorder.texts.documents[int(given.document.strip("\0"))]
        elif given and given.operator == "<<<":
            input_text = plain_text(given.target)
        elif given:
            input_file = plain_text(given.target)
        commands.append(PlainCommand(joint.strip(), words, input_text, input_file))
    return commands


class _Texts(BashScript):
    """Keeps each here-document's text, where a script keeps bash that gives it."""

    def __init__(self) -> None:
        super().__init__()
        self.documents: dict[int, str] = {}
        self._latest = ""

    def operand(self, parts: Sequence[Part]) -> str:
        if (text := plain_text(parts)) is None:
            raise Refusal
        self._latest = text
        return ""

    def fill_document(self, number: int, code: str) -> None:
        self.documents[number] = self._latest

    def function(self, code: str) -> str:
        raise Refusal


class _Recorder(Commands):
    """Notes each simple command in place of checking it, and has the parser write `@` for it."""

    def __init__(self) -> None:
        super().__init__(Checker((), (), (), writes=False), globs_may_vanish=False)
        self.script = self.texts = _Texts()
        self.found: list[tuple[list[str], Redirect | None]] = []

    def simple(self, assignments: list[Assignment], words: list[Word], redirects: list[Redirect]) -> str:
        inputs = [each for each in redirects if (each.operator, plain_text(each.target)) != ("2>&", "1")]
        if assignments or not words or not all(word.known for word in words) or inputs[1:]:
            raise Refusal
        for each in inputs:
            if each.operator not in ("<", "<<", "<<-", "<<<") or plain_text(each.target) is None:
                raise Refusal
        self.found.append(([word.text for word in words], inputs[0] if inputs else None))
        return "@"
