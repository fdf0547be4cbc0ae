"""The rules in the TOML files, and a reader of GNU-style options that accepts only those a rule lists."""

import functools
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .words import Refusal, Word, show

_SEPARATOR = Word("--")


@dataclass(frozen=True)
class Rule:
    """One table of rules.toml, whose header explains the fields."""

    reason: str
    options: str = ""
    write_options: str = ""
    needs: str = ""
    max_operands: int | None = None
    operand_pattern: str = ""
    in_order: bool = False
    values_apart: bool = False
    verbatim: bool = False
    no_separator: bool = False
    abbreviates: bool = True
    writes: bool = False
    usage: str = ""
    default_only: bool = False
    instead_of: list[str] = field(default_factory=list)


class Option(NamedTuple):
    name: str  # in full
    values: list[Word]
    words: list[Word]  # as it will be run


@functools.cache
def load_rules(file: str, separator: str = " ", default_only: bool = False) -> dict[str, Rule]:
    tables = tomllib.loads(Path(__file__).with_name(file).read_text(encoding="utf-8"))
    return {
        name: Rule(**table, default_only=default_only)
        for names, table in tables.items()
        for name in names.split(separator)
    }


@functools.cache
def rules() -> dict[str, Rule]:
    return load_rules("rules.toml") | load_rules("tools.toml", default_only=True)


@functools.cache
def arities(spec: str) -> dict[str, str]:
    """Reads `"-a -k= -i?"` as `{"-a": "", "-k": "=", "-i": "?"}`."""
    return {entry.rstrip("=?"): entry[len(entry.rstrip("=?")) :] for entry in spec.split()}


def allowed_options(rule: Rule, writes: bool) -> dict[str, str]:
    return arities(f"{rule.options} {rule.write_options}" if writes else rule.options)


def nearest(text: str, choices: Iterable[str]) -> list[str]:
    """The one that `text` misspells, if any."""
    import difflib

    return difflib.get_close_matches(text[:40], choices, 1, 0.85)


def option_refusal(program: str, option: str, rule: Rule) -> Refusal:
    near = nearest(option, arities(rule.options))
    advice = f" The nearest option is {near[0]}." if near else ""
    return Refusal(f"The option {show(option)} of `{program}` is not allowed. {rule.reason}{advice}")


def unknown_refusal(word: Word, role: str) -> Refusal:
    if word.pattern and not word.late:
        return Refusal(f"The shell would expand {show(word.text)}, which is {role}. Put it in single quotes.")
    return Refusal(f"{show(word.text)} is filled in at run time, so it cannot be {role}. Write it out.")


def as_meant(args: Sequence[Word]) -> list[Word]:
    """Takes a glob that starts with a dash for an option with a pattern in it, meant for the program."""
    return [Word(arg.text) if arg.pattern and not arg.late and arg.text[0] == "-" else arg for arg in args]


def launched(program: str, launcher: str, args: Sequence[Word]) -> list[Word]:
    """Words that start `program` by a fixed script of ours. They also work under xargs and find."""
    return [*map(Word, ("bash", "-p", "-c", launcher, program)), *args]


def read_options(
    program: str, rule: Rule, args: Sequence[Word], writes: bool
) -> tuple[list[Option], list[Word]]:
    """The options, and the operands."""
    options: list[Option] = []
    operands: list[Word] = []
    for item in read_arguments(program, rule, args, writes):
        if isinstance(item, Option):
            options.append(item)
        elif item is not _SEPARATOR:
            operands.append(item)
    return options, operands


def read_arguments(program: str, rule: Rule, args: Sequence[Word], writes: bool) -> Iterator[Option | Word]:
    """Options, operands and the `--` between them, in their order.

    Options come back one to a word and spelled in full, so that the program cannot read a bundle or an
    abbreviation differently.
    """
    listed = {"--help": "", "--version": ""} | allowed_options(rule, writes)
    pending = list(reversed(args))

    def take(name: str, joined: str | None) -> Option:
        arity = listed[name]
        if joined is not None and arity in ("=", "?"):
            together = [Word(f"{name}={joined}" if name.startswith("--") else name + joined)]
            value = word if word.late else Word(joined)
            return Option(name, [value], [Word(name), value] if rule.values_apart else together)
        count = arity.count("=")
        if joined is not None or count > len(pending):
            noun = "values" if count > 1 else "value"
            raise Refusal(f"The option `{name}` of `{program}` takes {count or 'no'} {noun}.")
        values = [pending.pop() for _ in range(count)]
        for value in values:
            if value.many and not value.late:
                raise unknown_refusal(value, f"the value of `{name}`")
        return Option(name, values, [Word(name), *values])

    while pending:
        word = pending.pop()
        # A glob such as --include=*.py is meant for the program, so it goes as text.
        text = word.head if word.late else word.text
        if text == "--" and word.known:
            yield _SEPARATOR
            break
        if (text == "-" and not word.late) or not text.startswith("-"):
            yield word
            if rule.in_order:
                break
        elif not word.known and not word.pattern:
            raise unknown_refusal(word, "joined to an option")
        elif "-NUM" in listed and re.fullmatch("-[0-9][0-9.]*", text):
            yield Option("-NUM", [], [Word(text)])
        elif text.startswith("--"):
            given, equals, value = text.partition("=")
            if word.late and not equals:
                continue
            names = [name for name in listed if name.startswith(given) and rule.abbreviates]
            names = [given] if given in listed else names
            if len(names) > 1:
                raise Refusal(f"{show(given)} could be {' or '.join(names[:4])}. Write it in full.")
            if not names:
                raise option_refusal(program, given, rule)
            yield take(names[0], value if equals else None)
        elif text in listed and text != "-NUM" and not word.late:  # also a long one with one dash: -layout
            yield take(text, None)
        else:
            for found in re.finditer("[0-9]+|." if "-NUM" in listed else ".", text[1:], re.DOTALL):
                name = "-" + found[0]
                rest = text[1 + found.end() :]
                if "-NUM" in listed and found[0].isdecimal():
                    yield Option("-NUM", [], [Word(name)])
                elif name not in listed:
                    has_long = any(len(each) > 2 and each[1].islower() for each in listed)
                    raise option_refusal(program, text if has_long else name, rule)
                elif listed[name]:
                    yield take(name, rest if rest or word.late else None)
                    break
                else:
                    yield take(name, None)
    yield from reversed(pending)


def arrange(program: str, rule: Rule, options: Sequence[Option], operands: list[Word]) -> list[Word]:
    """Options, then operands, with `--` before the first that might pass for an option."""
    words = [word for option in options for word in option.words]
    at_risk = [word.dashed or (word.text.startswith("-") and word.text != "-") for word in operands]
    if rule.no_separator:  # a glob is still safe, by the ./ that it gets
        if any(at_risk[:1]) and (operands[0].text.startswith("-") or not operands[0].pattern):
            raise Refusal(f"`{program}` could take {show(operands[0].text)} for an option. Use a `for` loop.")
        return [*words, *operands]
    operands = [word._replace(dashed=False) if word.pattern else word for word in operands]
    if any(at_risk[:1] if rule.in_order else at_risk):
        operands.insert(at_risk.index(True), Word("--"))
    return [*words, *operands]
