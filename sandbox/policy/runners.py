"""Programs that run programs. What they run meets the policy too."""

import re
from collections.abc import Callable, Sequence

from .options import Option, Rule, allowed_options, as_meant, option_refusal, unknown_refusal
from .variables import exportable
from .words import Refusal, Word, show

Check = Callable[[Sequence[Word]], list[Word]]
_XARGS_INPUT = Word("the input of xargs", known=False, many=True, dashed=True)


def find(rule: Rule, args: Sequence[Word], writes: bool, check: Check) -> list[Word]:
    listed = allowed_options(rule, writes)
    checked: list[Word] = []
    pending = as_meant(args)[::-1]
    while pending:
        word = pending.pop()
        checked.append(word)
        if not word.known and not word.pattern and (word.dashed or word.text.startswith("-")):
            raise Refusal(
                f"`find` could take {show(word.text)} for an action. Use `xargs -I{{}} find ./{{}}`."
            )
        if word.late or not word.text.startswith("-"):
            continue
        if word.text not in listed:
            raise option_refusal("find", word.text, rule)
        if word.text in ("-exec", "-execdir"):
            checked += _exec(pending, check)
        elif listed[word.text] and pending:
            if pending[-1].many and not pending[-1].pattern:
                raise unknown_refusal(pending[-1], f"the value of `{word.text}`")
            checked.append(pending.pop())
    return checked


def _exec(pending: list[Word], check: Check) -> list[Word]:
    command: list[Word] = []
    while pending and not _ends_exec(command, pending[-1]):
        if not (pending[-1].known or pending[-1].late):  # a value of ; would end the command early
            raise unknown_refusal(pending[-1], "inside `-exec`")
        command.append(pending.pop())
    if not pending or not command or (pending[-1].text == "+" and command[-1].text != "{}"):
        raise Refusal("`-exec` needs a program and an ending: `-exec wc -l {} +` or `-exec wc -l {} \\;`.")
    end = pending.pop()
    # What find fills in begins with a starting point, and so never with a dash.
    checked = check([_fill(word, "{}", dashed=False, many=end.text == "+") for word in command])
    if any(_ends_exec(checked[:index][-1:], word) for index, word in enumerate(checked)):
        raise Refusal("A `;` or `+` inside `-exec` would end it early. Pipe into xargs instead.")
    return [*checked, end]


def _ends_exec(before: Sequence[Word], word: Word) -> bool:
    return word.text == ";" or (word.text == "+" and bool(before) and "{}" in before[-1].text)


def _fill(word: Word, marker: str, *, dashed: bool, many: bool) -> Word:
    if word.late or marker not in word.text:
        return word
    return Word(word.text, known=False, many=many, dashed=dashed and word.text.startswith(marker))


def _xargs(options: Sequence[Option], command: Sequence[Word], check: Check) -> list[Word]:
    for word in (*command, *(value for option in options for value in option.values)):
        if not word.known and not word.pattern:
            raise unknown_refusal(word, "an argument of `xargs`")
    command = list(command) or [Word("echo")]
    replacing = [option for option in options if option.name in ("-I", "-i", "--replace")]
    if replacing:
        marker = replacing[-1].values[0] if replacing[-1].values else Word("{}")
        # The marker must not turn up in the words that checking adds or respells.
        if not marker.known or not marker.text or not all(word.known or word.late for word in command):
            raise Refusal("`xargs -I` needs a plain marker and no globs. Use `-I {}` and quote the rest.")
        command = [_fill(word, marker.text, dashed=True, many=False) for word in command]
    # A later -n or -L cancels -I, and then the input is appended after all.
    if not replacing or any(
        option.name in ("-n", "-L", "-l", "--max-args", "--max-lines") for option in options
    ):
        command.append(_XARGS_INPUT)
    checked = [word for word in check(command) if word is not _XARGS_INPUT]
    if replacing and any(word.known and marker.text in word.text for word in checked):
        raise Refusal(f"The marker {show(marker.text)} of `xargs` is part of an option. Use `-I {{}}`.")
    return checked


def _env(options: Sequence[Option], operands: Sequence[Word], check: Check) -> list[Word]:
    for index, word in enumerate(operands):
        name, equals, value = (word.text if word.known else word.head).partition("=")
        if not equals:
            return [*operands[:index], *check(operands[index:])]
        exportable(name, value if word.known else "", word.text)
    return list(operands)


def _timeout(options: Sequence[Option], operands: Sequence[Word], check: Check) -> list[Word]:
    if operands and not (operands[0].late or (operands[0].known and re.match("[0-9.]", operands[0].text))):
        raise Refusal(f"{show(operands[0].text)} is not a duration. Write `timeout 5 COMMAND`.")
    return [*operands[:1], *_time(options, operands[1:], check)]


def _time(options: Sequence[Option], operands: Sequence[Word], check: Check) -> list[Word]:
    return check(operands) if operands else []


# Each gives the words that follow the program's options.
AFTER_OPTIONS = {"xargs": _xargs, "env": _env, "timeout": _timeout, "time": _time}
