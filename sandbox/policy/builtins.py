"""Bash's own commands that steer a script or set its variables. They start no program.

Bash evaluates a subscript in a variable's name, so every name must be written out.
"""

import re
from collections.abc import Sequence

from ..wire.variables import LOCALES, PREFIX
from .options import Rule, read_options
from .variables import exportable, settable
from .words import Refusal, Word, show

_ANY_WORDS = (":", "break", "continue", "exit")
_READING = {
    "read": Rule("It reads a line into variables.", "-a= -d= -n= -N= -p= -r -s -t=", in_order=True),
    "mapfile": Rule("It reads lines into an array.", "-d= -n= -s= -t", in_order=True),
}
_READING["readarray"] = _READING["mapfile"]
_SWITCHES = {
    "set": (r"([-+]([efu]+|[efu]*o (pipefail|errexit|nounset|noglob))( |$))+", "set -euo pipefail"),
    "shopt": (
        r"(-[su]|-[pq]|)(( |^)(dotglob|failglob|globstar|lastpipe|nocaseglob|nocasematch|nullglob))*",
        "shopt -s globstar nullglob",
    ),
}
BUILTINS = frozenset({*_ANY_WORDS, *_READING, *_SWITCHES, "command", "export", "type", "unset"})


def builtin(words: Sequence[Word]) -> list[str]:
    """The bash for a command that starts with one of BUILTINS."""
    name = words[0].text
    args = words[1:]
    if name in _ANY_WORDS:
        return [name, *map(Word.source, args)]
    if name in _READING:
        return _reading(name, args)
    if name in _SWITCHES:
        pattern, example = _SWITCHES[name]
        written = " ".join(arg.source() for arg in args)
        if not re.fullmatch(pattern, written):
            shown = show(" ".join(word.text for word in words))
            raise Refusal(f"{shown} is not allowed. Switches such as `{example}` are.")
        return [name, written]
    if name == "export":
        return [name, *(exportable(arg.text, "", f"export {arg.text}") for arg in args)]
    if name == "unset":
        return [name, "-v", *(settable(arg.text, "") for arg in args if arg != Word("-v"))]
    options, operands = read_options(name, _LOOKING[name], args, writes=False)
    looks = any(option.name in ("-v", "-V") for option in options)
    if any(word.late and word.head.startswith("-") for word in args) or not (name == "type" or looks):
        raise Refusal(f"`{name}` may only look a program up, as in `command -v git`. To run one, name it.")
    return [name, *(option.words[0].text for option in options), "--", *map(Word.source, operands)]


_LOOKING = {
    "command": Rule("It may only look a program up.", "-v -V", in_order=True),
    "type": Rule("It looks a program up.", "-a -p -P -t", in_order=True),
}


def _reading(name: str, args: Sequence[Word]) -> list[str]:
    options, operands = read_options(name, _READING[name], args, writes=False)
    if loose := [arg for arg in args if arg.many or (arg.late and arg.head.startswith("-"))]:
        raise Refusal(f"{show(loose[0].text)} could become a name for `{name}`. Put it apart, in quotes.")
    code = [name]
    for option in options:
        values = [_array(option.values[0])] if option.name == "-a" else map(Word.source, option.values)
        code += [option.name, *values]
    if name == "read":
        return [*code, *(settable(word.text) for word in operands)]
    return [*code, *map(_array, operands or [Word("MAPFILE")])]


def _array(word: Word) -> str:
    if word.text in LOCALES or not (name := settable(word.text)).startswith(PREFIX):
        raise Refusal(f"{show(word.text)} cannot be an array. Use a name in lower case.")
    return name
