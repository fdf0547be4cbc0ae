"""The rules in rules.toml, and a reader of GNU-style options that accepts only those a rule lists."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .words import Refusal, Word, show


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
    writes: bool = False
    instead_of: list[str] = field(default_factory=list)


class Option(NamedTuple):
    name: str  # in full
    values: list[Word]
    words: list[Word]  # as it will be run


@functools.cache
def rules() -> dict[str, Rule]:
    tables = tomllib.loads(Path(__file__).with_name("rules.toml").read_text(encoding="utf-8"))
    return {name: Rule(**table) for names, table in tables.items() for name in names.split()}


@functools.cache
def arities(spec: str) -> dict[str, str]:
    """`"-a -k= -i?"` as `{"-a": "", "-k": "=", "-i": "?"}`."""
    return {entry.rstrip("=?"): entry[len(entry.rstrip("=?")) :] for entry in spec.split()}


def allowed_options(rule: Rule, writes: bool) -> dict[str, str]:
    return arities(f"{rule.options} {rule.write_options}" if writes else rule.options)


def option_refusal(program: str, option: str, rule: Rule) -> Refusal:
    listed = [name for name in arities(rule.options) if not name.startswith("--")]
    choices = f" Its options include: {' '.join(listed)}" if listed else ""
    return Refusal(f"The option {show(option)} of `{program}` is not allowed. {rule.reason}{choices}")


def unknown_refusal(word: Word, role: str) -> Refusal:
    if word.pattern:
        return Refusal(f"The shell would expand {show(word.text)}, which is {role}. Put it in single quotes.")
    return Refusal(f"{show(word.text)} is filled in at run time, so it cannot be {role}. Write it out.")


def read_options(
    program: str, rule: Rule, args: Sequence[Word], writes: bool
) -> tuple[list[Option], list[Word]]:
    """Split arguments into options and operands.

    Options come back one to a word and spelled in full, so that the program cannot read a bundle or an
    abbreviation differently.
    """
    listed = {"--help": "", "--version": ""} | allowed_options(rule, writes)
    options: list[Option] = []
    operands: list[Word] = []
    pending = list(reversed(args))

    def take(name: str, joined: str | None) -> None:
        arity = listed[name]
        if joined is not None and arity in ("=", "?"):
            together = [Word(name + "=" * name.startswith("--") + joined)]
            options.append(
                Option(name, [Word(joined)], [Word(name), Word(joined)] if rule.values_apart else together)
            )
            return
        count = arity.count("=")
        if joined is not None or count > len(pending):
            raise Refusal(
                f"The option `{name}` of `{program}` takes {count or 'no'} value{'s' * (count > 1)}."
            )
        values = [pending.pop() for _ in range(count)]
        for value in values:
            if value.many:
                raise unknown_refusal(value, f"the value of `{name}`")
        options.append(Option(name, values, [Word(name), *values]))

    while pending:
        word = pending.pop()
        text = word.text  # a glob such as --include=*.py is meant for the program, so it goes as text
        if text == "--" and word.known:
            break
        if text == "-" or not text.startswith("-"):
            operands.append(word)
            if rule.in_order:
                break
        elif not word.known and not word.pattern:
            raise unknown_refusal(word, "joined to an option")
        elif "-NUM" in listed and re.fullmatch("-[0-9][0-9.]*", text):
            options.append(Option("-NUM", [], [Word(text)]))
        elif text.startswith("--"):
            given, equals, value = text.partition("=")
            names = [given] if given in listed else [name for name in listed if name.startswith(given)]
            if len(names) > 1:
                raise Refusal(f"{show(given)} could be {' or '.join(names[:4])}. Write it in full.")
            if not names:
                raise option_refusal(program, given, rule)
            take(names[0], value if equals else None)
        else:
            for found in re.finditer("[0-9]+|." if "-NUM" in listed else ".", text[1:], re.DOTALL):
                name, rest = "-" + found[0], text[1 + found.end() :]
                if "-NUM" in listed and found[0].isdecimal():
                    options.append(Option("-NUM", [], [Word(name)]))
                elif name not in listed:
                    raise option_refusal(program, name, rule)
                elif listed[name]:
                    take(name, rest or None)
                    break
                else:
                    take(name, None)
    return options, operands + pending[::-1]


def arrange(rule: Rule, options: Sequence[Option], operands: list[Word]) -> list[Word]:
    """Options, then operands, with `--` before the first that might pass for an option."""
    words = [word for option in options for word in option.words]
    at_risk = [word.dashed or (word.text.startswith("-") and word.text != "-") for word in operands]
    operands = [word._replace(dashed=False) if word.pattern else word for word in operands]
    if any(at_risk[:1] if rule.in_order else at_risk):
        operands.insert(at_risk.index(True), Word("--"))
    return [*words, *operands]
