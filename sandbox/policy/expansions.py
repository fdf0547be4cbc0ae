"""Reads words, with their quotes and expansions. Each expansion is written anew, in a listed form.

None of these forms evaluates a value: `${!x}`, `${x@P}` and the like have no translation, and so are refused.
"""

import abc
import functools
import re

from ..wire.variables import in_bash, is_name
from .arithmetic import arithmetic
from .script import BashScript
from .variables import settable
from .words import Part, Refusal, decode_ansi, show

WORD_ENDS = " \t\n|&;<>()"
_NAME = "[A-Za-z_][A-Za-z0-9_]*"


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.DOTALL)


@functools.cache
def _plain_run(ends: str, special: str) -> str:
    return f"[^{re.escape(ends + special)}]+"


class WordReader(abc.ABC):
    def __init__(self, text: str, script: BashScript) -> None:
        self.text = text
        self.at = 0
        self.script = script

    @abc.abstractmethod
    def substitution(self, text: str | None = None) -> str:
        """A function's name for the commands from here to a closing parenthesis, or for those in `text`."""

    def peek(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := _compiled(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def unclear(self, start: int | None = None) -> Refusal:
        near = self.text[self.at if start is None else start :].strip() or self.text[-30:].strip()
        return Refusal(
            f"The shell syntax at {show(near)} is not understood. Close every quote and block, and put "
            "characters such as ( ) ; # in quotes if they are plain text."
        )

    def parts(self, ends: str = WORD_ENDS) -> list[Part]:
        """Reads a word's parts, up to one of `ends` that is outside quotes.

        There are none if no word starts here.
        """
        parts: list[Part] = []
        while self.at < len(self.text):
            start = self.at
            char = self.text[self.at]
            if char == "<" and ends is WORD_ENDS and self.take(r"<\("):
                code = f"<( {self.substitution()} )"
                parts.append(Part(self.text[start : self.at], code=code))
            elif char in ends:
                break
            elif found := self.take(_plain_run(ends, "\\'\"$`")):
                parts.append(Part(found[0]))
            elif found := self.take(r"'([^']*)'|\\([^\n])"):
                parts.append(Part(found[1] or found[2] or "", quoted=True))
            elif found := self.take(r"\$'((?>(?:[^'\\]|\\.)*))'"):
                parts.append(Part(decode_ansi(found[1]), quoted=True))
            elif self.take(r'\$?"'):
                parts += self._double_quoted(start)
            elif char in "$`":
                parts.append(self._expansion(quoted=False))
            elif not self.take(r"\\\n"):
                raise self.unclear()
        return parts

    def quoted_parts(self, ends: str) -> list[Part]:
        """Reads text as in double quotes, or with no `ends` as in a here-document."""
        parts = []
        while self.at < len(self.text) and self.text[self.at] not in ends:
            if found := self.take(_plain_run(ends, "\\$`")):
                parts.append(Part(found[0], quoted=True))
            elif found := self.take(rf"\\(?:\n|([$`\\{re.escape(ends)}]))?"):
                if found[0] != "\\\n":
                    parts.append(Part(found[1] or "\\", quoted=True))
            else:
                parts.append(self._expansion(quoted=True, in_document=not ends))
        return parts

    def arithmetic(self, ends: str) -> str:
        """Reads an expression, up to one of `ends` that is outside parentheses."""
        parts: list[Part] = []
        depth = 0
        while self.at < len(self.text) and (depth or self.text[self.at] not in ends):
            start = self.at
            char = self.text[self.at]
            if char in "$`":
                parts.append(self._expansion(quoted=True))
            elif self.take('"'):
                parts += self._double_quoted(start)
            elif found := self.take(rf"({_NAME})\["):
                with self.script.nested("Expansions"):
                    element = f"{in_bash(found[1])}[{self._index(start)}]"
                value = Part(self.text[start : self.at], code=f"${{{element}}}", variable=element)
                parts += [Part("("), value, Part("+0)")]
            elif not self.take(r"\\\n"):
                if char == "(":
                    self.script.count_operator()
                depth += (char == "(") - (char == ")")
                self.take("[A-Za-z0-9_]+|.")
                earlier = parts.pop().text if parts and not parts[-1].code else ""
                parts.append(Part(earlier + self.text[start : self.at]))
        return arithmetic(parts, self.script)

    def _double_quoted(self, start: int) -> list[Part]:
        parts = self.quoted_parts('"')
        if not self.take('"'):
            raise self.unclear(start)
        return parts or [Part("", quoted=True)]

    def _expansion(self, quoted: bool, in_document: bool = False) -> Part:
        start = self.at
        variable = ""
        many = False
        if found := self.take(rf"\$({_NAME})"):
            self.script.count_operator()
            variable = in_bash(found[1])
            code = f"${{{variable}}}"
        elif found := self.take(r"\$([-0-9@*#?$!])"):
            self.script.count_operator()
            code = found[0] if found[1] in "?#" else f"${{{found[1]}}}"
            many = found[1] == "@"
        elif self.take(r"\$\(\("):
            with self.script.nested("Expansions"):
                code = f"$(( {self.arithmetic(')')} ))"
            if not self.take(r"\)\)"):
                raise self.unclear(start)
        elif self.take(r"\$\("):
            code = f"$( {self.substitution()} )"
        elif found := self.take(r"`((?>(?:[^`\\]|\\.)*))`"):
            escapes = r'\\([$`\\"])' if quoted and not in_document else r"\\([$`\\])"
            inner = re.sub(escapes, r"\1", found[1])
            code = f"$( {self.substitution(inner)} )"
        elif self.take(r"\$\{"):
            with self.script.nested("Expansions"):
                code, variable, many = self._parameter(start, quoted)
        elif found := self.peek(r"\$\[[^\]]*\]?"):
            raise Refusal(f"{show(found[0])} is an old form of arithmetic. Use $((...)).")
        elif self.take(r"\$(?!\\\n)"):
            return Part("$", quoted)
        else:
            raise self.unclear()
        return Part(self.text[start : self.at], quoted, code, variable, many)

    def _index(self, start: int) -> str:
        code = f"$(( {self.arithmetic(']')} ))"
        if not self.take(r"\]"):
            raise self.unclear(start)
        return code

    def _parameter(self, start: int, quoted: bool) -> tuple[str, str, bool]:
        """What follows `${`. Returns the fields of its Part: code, variable and many."""
        if keys := self.take(rf"!({_NAME})(\[[@*]\])\}}"):
            return f"${{!{in_bash(keys[1])}{keys[2]}}}", "", True
        if found := self.take(rf"(#(?=[A-Za-z0-9_@*]))?({_NAME}|[0-9]+|[@*#?$])"):
            length = found[1] or ""
            name = found[2]
            target = in_bash(name) if is_name(name) else name
            if is_name(name) and self.take(r"\["):
                every = self.take(r"[@*]\]")
                target += f"[{every[0]}" if every else f"[{self._index(start)}]"
            operation = "" if length else self._operation(name, quoted)
            if self.take(r"\}"):
                is_plain = is_name(name) and not (length or operation or target.endswith(("@]", "*]")))
                many = not length and target.endswith(("@", "@]"))
                return f"${{{length}{target}{operation}}}", target if is_plain else "", many
        written = self.text[start:].partition("}")
        raise Refusal(
            f"{show(written[0] + written[1])} is not an allowed expansion. "
            "Defaults (:-), lengths, slices, trimming (# and %), replacing (/) and case (^^ and ,,) work."
        )

    def _operation(self, name: str, quoted: bool) -> str:
        operand = self.script.operand
        if found := self.take(":?[-+?=]"):
            if found[0].endswith("="):
                settable(name)
            if not quoted:
                return found[0] + operand(self.parts("}"))
            parts = self.quoted_parts('"}')  # here a single quote is plain text
            while self.take('"'):
                parts += self._double_quoted(self.at - 1) + self.quoted_parts('"}')
            return found[0] + operand(parts)
        if found := self.take(r"##?|%%?|\^\^?|,,?"):
            return found[0] + operand(self.parts("}"))
        if found := self.take("/[/#%]?"):
            first = [Part("/")] if found[0] == "//" and self.take("/") else []
            pattern = operand(first + self.parts("/}")) or '""'
            return f"{found[0]}{pattern}/{operand(self.parts('}')) if self.take('/') else ''}"
        code = ""
        for _ in ("offset", "length"):
            if self.take(":"):
                code += f":$(( {self.arithmetic(':}')} ))"
        return code
