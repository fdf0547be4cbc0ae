"""git's reading commands, run so that a repository can neither start a program nor be changed."""

import re
from collections.abc import Sequence

from . import git_secrets
from .git_launcher import LAUNCHER
from .options import Option, Rule, launched, load_rules, option_refusal, read_arguments, unknown_refusal
from .words import Refusal, Word, show

_NO_EFFECT = ("--no-pager", "-P", "--no-optional-locks")
_SETTING = re.compile(r"(core\.quotepath|color\.ui)=[a-z]+", re.IGNORECASE)
_LISTS = {"-l", "--list", "-n", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at"}
# What ends the options before the input of xargs. Other commands need a `--` of the user's own.
_SEPARATORS = dict.fromkeys(("log", "show"), "--end-of-options") | dict.fromkeys(("blame", "ls-files"), "--")


def git(rule: Rule, args: Sequence[Word]) -> list[Word]:
    folders: list[Word] = []
    settings: list[Word] = []
    while args and args[0].text.startswith("-") and args[0] != Word("--version"):
        option = args[0]
        value = args[1] if args[1:] else Word("")
        if option == Word("-C"):
            if value.many and not value.late:
                raise unknown_refusal(value, "the value of `-C`")
            folders += [option, value]
        elif option == Word("-c") and value.known and _SETTING.fullmatch(value.text):
            settings += [option, value]
        elif not option.known or option.text not in _NO_EFFECT:
            raise option_refusal("git", option.text, rule)
        args = args[1 if option.text in _NO_EFFECT else 2 :]
    if args and not args[0].known:
        raise unknown_refusal(args[0], "the command of `git`")
    commands = load_rules("git.toml", separator=", ")
    written = [arg.text for arg in args[:2]]
    name = " ".join(written) if " ".join(written) in commands and args[-1:] and args[:2][-1].known else ""
    name = name or "".join(written[:1])
    if name not in commands or written[: name.count(" ") + 1] != name.split():
        raise Refusal(f"{show(' '.join(['git', *written[:1]]))} is not allowed. {rule.reason}")
    words = _arguments(name, commands[name], args[name.count(" ") + 1 :])
    if name in ("status", "diff"):  # to look inside a submodule, git would run there, with its configuration
        words.insert(0, Word("--ignore-submodules=dirty"))
    return launched("git", LAUNCHER, [*folders, *settings, *map(Word, name.split()), *words])


def _arguments(name: str, rule: Rule, args: Sequence[Word]) -> list[Word]:
    """Checks git's arguments, and keeps their order. No word but a listed option starts with a dash."""
    words: list[Word] = []
    given: set[str] = set()
    operands: list[Word] = []
    ranges: list[Word] = []
    for item in read_arguments(f"git {name}", rule, args, writes=False):
        if isinstance(item, Option):
            if item.name in ("--help", "--version"):  # the first starts `man`
                raise option_refusal(f"git {name}", item.name, rule)
            given.add(item.name)
            words += _joined(item)
            ranges += item.values if item.name == "-L" and name != "blame" else []
            continue
        if item.text.startswith("-") and item != Word("--") and not item.late:
            raise Refusal(f"`git` could take {show(item.text)} for an option. Put ./ before a file's name.")
        if item.dashed and not item.pattern and Word("--") not in words:
            if name not in _SEPARATORS:
                raise Refusal(f"`git` could take {show(item.text)} for an option. Put `--` before it.")
            words.append(Word(_SEPARATORS[name]))
        words.append(item)
        operands.append(item)
    git_secrets.check_paths(name, operands, ranges)
    if operands and name in ("branch", "tag") and given & _LISTS:
        return [Word("--list"), *words]
    if operands and rule.max_operands == 0:
        raise Refusal(
            f"{show(operands[0].text)} is not allowed as an argument of `git {name}`. {rule.reason}"
        )
    return words


def _joined(option: Option) -> list[Word]:
    """Returns the option as one word, so that git cannot take the value for an option of its own."""
    if len(option.words) == 1:
        return option.words
    value = option.values[0]
    is_long = option.name.startswith("--")
    if value.known and (value.text or is_long):
        return [Word(f"{option.name}={value.text}" if is_long else option.name + value.text)]
    if value.dashed or (value.text.startswith("-") and not value.late):
        raise unknown_refusal(value, f"the value of `{option.name}`")
    return option.words
