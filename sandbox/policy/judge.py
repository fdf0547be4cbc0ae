"""Judges a command, and gives its Verdict."""

import re

from ..limits import MAX_COMMAND_CHARS
from .checker import Checker
from .commands import Commands, network_refusal, program_source
from .git_launcher import FREE_LAUNCHER
from .script import MAX_CHARS
from .syntax import Parser
from .verdict import Verdict
from .words import Refusal, Word, quote, show

MAX_ARGV_CHARS = 1_000_000  # of one program's final words
_GIT = f'git() {{ "$BASH" -p -c {quote(FREE_LAUNCHER)} git "$@"; }}; '


def judge(command: str | list[str], checker: Checker | None) -> Verdict:
    """Gives the verdict on a command. With no checker, all that bash can be given is allowed."""
    try:
        if isinstance(command, str):
            _check_text(command, MAX_CHARS if checker else MAX_COMMAND_CHARS, "[\0\ud800-\udfff]")
            if checker:
                return _script(command, checker)
            preamble = _GIT if "git" in command else ""
            return _unchecked(f"{preamble}eval -- {quote(command)}")
        # Python gives file names that are not UTF-8 as the surrogates DC80 to DCFF.
        _check_text(" ".join(command), MAX_ARGV_CHARS, "[\0\ud800-\udc7f\udd00-\udfff]")
        words = [Word(word) for word in command or [""]]
        if not checker:
            return _unchecked(" ".join(["exec", "--", *map(Word.source, words)]))
        if words[0].text == "<":  # how a script tells of a redirect's target
            raise network_refusal(" ".join(command))
        return _verdict(checker, " ".join(program_source(checker.program(words, depth=0))))
    except Refusal as refusal:
        return Verdict(allowed=False, reason=str(refusal))


def _check_text(text: str, limit: int, forbidden: str) -> None:
    if len(text) > limit:
        raise Refusal(f"The command is too long (the limit is {limit:,} characters). Split it, or use xargs.")
    if bad := re.search(forbidden, text):
        raise Refusal(f"The character {show(bad[0])} cannot be in a command. Remove it.")


def _unchecked(script: str) -> Verdict:
    return Verdict(allowed=True, script=script, trust="all")


def _script(text: str, checker: Checker) -> Verdict:
    if not checker.entries and not checker.ask:
        raise Refusal("No programs are allowed. Use Python.")
    commands = Commands(checker, globs_may_vanish="nullglob" in text)
    if not (code := Parser(text, commands).whole()):
        raise Refusal("The command is empty. Give one, such as `ls`.")
    return _verdict(checker, commands.script.finish(code), commands)


def _verdict(checker: Checker, script: str, commands: Commands | None = None) -> Verdict:
    asked = checker.asked or (commands.asked_later if commands else [])
    names = ", ".join(f"`{entry}`" for entry in dict.fromkeys(asked))
    return Verdict(
        allowed=not asked,
        needs_approval=bool(asked),
        reason=f"{names} needs a person's approval." if asked else "",
        script=script,
        checks_later=bool(commands and commands.script.checks_later),
        approval_waits=bool(asked) and not checker.asked,
        trust="programs" if checker.needs_whole_environment() else "rules",
    )
