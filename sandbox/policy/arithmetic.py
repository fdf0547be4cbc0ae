"""Arithmetic that cannot run code.

Bash evaluates a variable's value as more arithmetic, and a subscript in that can hold a command. So every
value is filtered on its way in: all but digits, signs and blanks become dots, which are a syntax error.
"""

import itertools
import re
import string
from collections.abc import Sequence

from ..wire.variables import PREFIX, in_bash
from .script import BashScript
from .variables import settable
from .words import Part, Refusal, show

_TOKEN = re.compile(
    r"""\s+ | (?P<number>[0-9][0-9A-Za-z\#]*) | (?P<name>[A-Za-z_]\w*)
      | (?P<operator>[-+*/%<>=!&|^~?:,]+|[()]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ASSIGNS = re.compile(r"\s*(\+\+|--|([-+*/%&|^]|<<|>>)?=(?!=))")
_OWN_NUMBER = re.compile(r"\$[?#]|\$\{#\w+(\[[@*]\])?\}|\$\(\( .* \)\)")  # a status, a length, a sum
_NOT_DECIMAL = f"[!{string.digits} \t+-]"
_NOT_DIGIT = (
    f"[!{string.digits}{string.ascii_letters}]"  # after `16#` or `0x`, letters are part of the number
)


def arithmetic(parts: Sequence[Part], script: BashScript) -> str:
    """The text to put between (( and ))."""
    code = ""
    names = dict[str, None]()
    has_base = False
    # With `) | (` in it, bash would read $((...)) as commands.
    steps = [(char == "(") - (char == ")") for part in parts if not part.code for char in part.text]
    if sum(steps) or min(itertools.accumulate(steps), default=0) < 0:
        raise _unclear(parts)
    for part in parts:
        if part.code:
            code += _filtered(part, _NOT_DIGIT if has_base else _NOT_DECIMAL, script)
            has_base = False
            continue
        for token in _TOKEN.finditer(part.text):
            text = token[0]
            rest = part.text[token.end() :]
            has_base = token.lastgroup == "number" and text.endswith(("#", "x"))
            if token.lastgroup == "other":
                raise _unclear(parts)
            if token.lastgroup == "number":
                code += text
            elif token.lastgroup != "name":
                code += f" {text.strip()} "
            elif (name := in_bash(text)).startswith(PREFIX):
                # Only a plain assignment leaves the old value unread.
                if code.strip()[-1:] not in ("", ",") or not re.match(r"\s*=(?!=)", rest):
                    names[name] = None
                code += f" {name} "
            else:
                if _ASSIGNS.match(rest):
                    settable(text)
                code += f" ( {_variable(name, _NOT_DECIMAL, script)} +0 ) "  # a value, so it cannot be set
    # A name must stay one, to be set. Its filtered value goes first, and unless it is a number stops all.
    return "".join(f"( {_variable(name, _NOT_DECIMAL, script)} +0 ) , " for name in names) + code


def _unclear(parts: Sequence[Part]) -> Refusal:
    written = "".join(part.text for part in parts).strip()
    return Refusal(f"The arithmetic {show(written)} is not understood. For fractions, use awk or bc.")


def _variable(name: str, unwanted: str, script: BashScript) -> str:
    return f"${{{name}//{script.constant(unwanted)}/.}}"


def _filtered(part: Part, unwanted: str, script: BashScript) -> str:
    if part.variable:
        return _variable(part.variable, unwanted, script)
    if _OWN_NUMBER.fullmatch(part.code):
        return part.code
    script.define('__filter() { printf %s "${2//$1/.}"; }')
    return f'$( __filter "{script.constant(unwanted)}" "{part.code}" "" )'
