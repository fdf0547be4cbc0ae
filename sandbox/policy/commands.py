"""Turns one simple command into bash: as checked words if they are known, or else as a question.

`__check`, which the guest defines, sends a program's final words to the host, and runs what comes back.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..wire.variables import PREFIX, SHELL_SETTINGS
from .builtins import BUILTINS, builtin
from .checker import Checker
from .options import as_meant
from .python_tests import PYTHON_RUNNERS
from .readers import ReadsSqlFromInput
from .script import BashScript
from .variables import exportable, settable
from .words import Part, Refusal, Word, always_quote, plain_text, show

_HARMLESS_TARGETS = ("/dev/null", "/dev/stdout", "/dev/stderr")
# So that a loop need not wait for the host at every turn. The first $2 words have passed, whatever follows
# them, unless one of the rest matches $1 or they are very long. Only then is the host asked.
_CHECK_IF = (
    '__check_if() { local word risk=$1 rest=$(($2 + 3)) size=0; for word in "${@:rest}"; do '
    "if [[ $word == $risk ]] || (((size += ${#word} + 1) > 100000)); "
    'then __check "${@:3}" && :; return; fi; done; "${@:3}" && :; }'
)
_ANY_OPERANDS = Word("any words that start with no dash", known=False, many=True)


class Assignment(NamedTuple):
    name: str
    operator: str
    value: list[Part]
    items: list[Word] | None  # of an array
    written: str


class Redirect(NamedTuple):
    operator: str
    target: list[Part]
    document: str = ""  # the mark of a here-document


def network_refusal(written: str) -> Refusal:
    return Refusal(f"{show(written)} would open a network connection. Use files in the workspace.")


def program_source(words: Sequence[Word]) -> list[str]:
    first, *rest = words  # unquoted, `time` would be bash's keyword
    return [always_quote(first.text) if first.text == "time" else first.source(), *map(Word.source, rest)]


def _runs_python_tests(words: Sequence[Word]) -> bool:
    start = [word.text for word in itertools.takewhile(lambda word: word.known, words)]
    return any(start[: len(runner)] == runner for runner in map(str.split, PYTHON_RUNNERS))


class Commands:
    """Checks simple commands, and writes them anew.

    `globs_may_vanish`: with nullglob, the next word can take a glob's place, so globs are checked late.
    """

    def __init__(self, checker: Checker, globs_may_vanish: bool) -> None:
        self.script = BashScript()
        self._checker = checker
        self._globs_may_vanish = globs_may_vanish
        self.asked_later: list[str] = []

    def allow_timing(self) -> None:
        self._checker.program([Word("time")], depth=0)

    def is_builtin(self, word: Word) -> bool:
        """Whether the command is handled as a builtin.

        A policy that names one has it run as any other program.
        """
        return word.known and word.text in BUILTINS and not self._checker.names(word.text)

    def simple(self, assignments: list[Assignment], words: list[Word], redirects: list[Redirect]) -> str:
        setup: list[str] = []
        name = words[0].text if words else None
        code = [self._assignment(each, words) for each in assignments]
        if words and self.is_builtin(words[0]):
            if name == "shopt" and Word("nullglob") in words and not self._globs_may_vanish:
                raise Refusal("`nullglob` must be written plainly, with no quotes inside it.")
            rest = builtin(words)
            code = [rest[0], *code, *rest[1:]] if name == "export" else [*code, *rest]
            if code == ["export"]:
                raise Refusal("`export` needs a setting, as in `export LC_ALL=C`. To list them, use `env`.")
        elif words:
            try:
                code += self._program(words, setup)
            except ReadsSqlFromInput:
                if name != "sqlite3":
                    raise
                sql = Word("its input", "$'\\n'\"$(cat)\"", known=False, late=True)
                code = ["{", *code, *self._program([*words, sql], setup), "; }"]
        return self.redirected(" ".join(code), redirects, setup)

    def content(self, redirects: list[Redirect]) -> str:
        """Writes `$(< file)`, which bash only knows in just that form."""
        setup: list[str] = []
        code = " ".join(self._redirect(each, setup) for each in redirects)
        return "; ".join([*setup, f'content=$( {code} ) && printf %s "$content"'])

    def redirected(self, code: str, redirects: list[Redirect], earlier: Sequence[str] = ()) -> str:
        setup = list(earlier)
        code = " ".join([code, *(self._redirect(each, setup) for each in redirects)]).strip()
        if not setup:
            return code
        if "$?" in code:
            setup = ["status=$?", *setup, '(exit "$status") && :']
        return f"{{ {'; '.join(setup)}; {code}; }}"

    def _assignment(self, assignment: Assignment, words: list[Word]) -> str:
        program = words[0].text if words else None
        name, operator, value, items, written = assignment
        literal = plain_text(value) if operator == "=" and items is None else None
        if program is None or (name in SHELL_SETTINGS and program in ("read", "mapfile", "readarray")):
            target = settable(name, literal)
        elif name == "PYTHONPATH" and _runs_python_tests(words):
            target = name  # it gains nothing, as tests are already any code
        else:
            target = exportable(name, literal, written)
        if items is None:
            return target + operator + self.script.operand(value)
        if program or not target.startswith(PREFIX):
            raise Refusal(f"{show(name)} cannot be an array. Give it one value.")
        return target + operator + _array(items)

    def _program(self, words: list[Word], setup: list[str]) -> list[str]:
        checker = self._checker
        already = len(checker.asked)
        checked = checker.program(words, depth=0)
        late = any(word.late for word in words)
        asked = checker.asked[already:]
        waits = not all(word.known for word in words) and (late or asked or self._globs_may_vanish)
        if not waits or words[0].text == "cd":
            return self._guarded(checked, setup)
        self.asked_later += asked
        del checker.asked[already:]
        words = as_meant(words)
        name = words[0].text
        count = next((at for at, word in enumerate(words) if not word.known), len(words))
        if checker.may_ask(name):
            question = ["__check"]
        elif name in ("echo", "true", "false") or (name == "printf" and count > 1 and words[1].text != "--"):
            return self._guarded(words, setup)  # the check that has passed holds for all values
        elif name in ("test", "["):
            question = ["__check_if", "'-[vR]'", "1"]
        elif passed := self._takes_any_operands(words[:count]):
            question = ["__check_if", "'-*'", str(len(passed))]
            words = [*passed, *words[count:]]
        else:
            question = ["__check"]
        self.script.checks_later = True
        if question[0] == "__check_if":
            self.script.define(_CHECK_IF)
        return [*question, *self._guarded(words, setup)]

    def _takes_any_operands(self, start: list[Word]) -> list[Word]:
        """Returns `start` as checked if `find -exec START {} +` would be allowed, or else nothing."""
        if Word("--") in start or any(word.text.endswith("awk") for word in start):  # awk opens /inet/...
            return []
        already = len(self._checker.asked)
        try:
            *passed, last = self._checker.program([*start, _ANY_OPERANDS], depth=0)
        except Refusal:
            return []
        finally:
            asked = self._checker.asked[already:]
            del self._checker.asked[already:]
        return passed if last is _ANY_OPERANDS and passed[0] == start[0] and not asked else []

    def _guarded(self, words: list[Word], setup: list[str]) -> list[str]:
        code = program_source(words)
        for index, word in enumerate(words):
            if word.known and len(word.text) > 500:  # such as a launcher, which may recur
                code[index] = f'"{self.script.constant(word.text)}"'
            elif word.pattern and word.dashed:
                # No `--` protects this glob, so bash itself turns a match such as -delete into ./-delete.
                setup.append(f"names{index}={_array([word])}")
                code[index] = f'"${{names{index}[@]/#-/./-}}"'
        return code

    def _redirect(self, redirect: Redirect, setup: list[str]) -> str:
        operator, parts, document = redirect
        kind = operator.lstrip("0123456789")
        written = "".join(part.text for part in parts)
        shown = show(f"{operator} {written}")
        duplicates = kind == ">&" and plain_text(parts) in ("1", "2")
        if operator == ">&" and not re.fullmatch("[0-9]*-?", plain_text(parts) or ""):
            operator = kind = "&>"  # the same, except that bash expands the target of >& twice
        # Input and output never mix: with a file on descriptor 1, >/dev/stdout would empty that file.
        descriptors = ("", "0") if kind[0] == "<" else ("", "1", "2")
        if operator.removesuffix(kind) not in descriptors or kind == "<>" or kind.endswith("&") != duplicates:
            raise Refusal(f"{shown} is not allowed. Use < file, 2>&1, >&2 or >/dev/null.")
        if duplicates or document:
            return document or operator + written
        if kind == "<<<":
            return f"<<< {self.script.operand(parts)}"
        target, *others = self.script.words(parts) or [Word("")]
        if others:
            raise Refusal(f"{shown} names several files. Name one.")
        if re.match("/dev/(tcp|udp)/", target.text):
            raise network_refusal(f"{operator} {written}")
        if kind != "<" and not self._checker.writes and (target.late or target.text not in _HARMLESS_TARGETS):
            raise Refusal(
                f"{shown} would write a file. Leave it out to see the output, or write from Python."
            )
        if not target.late or target.pattern.startswith("<("):
            return f"{operator} {target.source()}"
        name = f"target{len(setup)}"
        self.script.checks_later = True
        setup.append(f"{name}={_array([target])}")
        setup.append(f"case ${{{name}-}} in (/dev/tcp/* | /dev/udp/*) __check '<' \"${name}\"; esac")
        return f'{operator} "${{{name}[@]}}"'


def _array(words: Sequence[Word]) -> str:
    """Writes an array's words, with '' before a leading [...], which bash would evaluate as a subscript."""
    sources = (word.source() for word in words)
    return "(" + " ".join(f"''{each}" if each.startswith("[") else each for each in sources) + ")"
