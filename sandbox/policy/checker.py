"""Checks every command against a policy, and rebuilds the script from the words that passed."""

import itertools
import re
from collections.abc import Sequence

from .options import (
    Option,
    Rule,
    allowed_options,
    arrange,
    option_refusal,
    read_options,
    rules,
    unknown_refusal,
)
from .scripts import check_awk, check_sed
from .syntax import MAX_CHARS, MAX_DEPTH, Command, parse
from .verdict import Verdict
from .words import Refusal, Word, quote, show

_SYSTEM_FOLDER = re.compile(r"\A(/usr(/local)?)?/bin/(?=[^/]+\Z)")
_HARMLESS_TARGETS = ("/dev/null", "/dev/stdout", "/dev/stderr")
_XARGS_INPUT = Word("the input of xargs", known=False, many=True, dashed=True)


class Checker:
    """One use of a policy. Methods raise Refusal; `judge` turns that into a Verdict."""

    def __init__(
        self, allow: Sequence[str] | None, also: Sequence[str], ask: Sequence[str], writes: bool
    ) -> None:
        self.also, self.ask, self.writes = also, ask, writes
        default = [name for name, rule in rules().items() if writes or not rule.writes]
        self.entries = [*(default if allow is None else allow), *also]
        self.asked: list[str] = []

    def judge(self, command: str | list[str]) -> Verdict:
        text = command if isinstance(command, str) else " ".join(command)
        try:
            if len(text) > MAX_CHARS * (1 if isinstance(command, str) else 100):
                raise Refusal(
                    f"The command is too long (the limit is {MAX_CHARS:,} characters). Split it up."
                )
            # Python gives file names that are not UTF-8 as the surrogates DC80 to DCFF.
            if bad := re.search(
                "[\0\ud800-\udfff]" if command is text else "[\0\ud800-\udc7f\udd00-\udfff]", text
            ):
                raise Refusal(f"The character {show(bad[0])} cannot be in a command. Remove it.")
            if isinstance(command, str):
                script = " ".join(
                    item if isinstance(item, str) else self.command(item) for item in parse(command)
                )
            else:
                words = self.program([Word(word) for word in command or [""]], depth=0)
                script = " ".join(map(Word.source, words))
        except Refusal as refusal:
            return Verdict(allowed=False, reason=str(refusal))
        if self.asked:
            names = ", ".join(f"`{entry}`" for entry in dict.fromkeys(self.asked))
            return Verdict(False, True, f"{names} needs a person's approval.", script)
        return Verdict(allowed=True, script=script)

    def describe(self) -> str:
        if not self.entries and not self.ask:
            return "No programs are allowed."
        writing = "`> file` and options that write are allowed" if self.writes else "No `> file`"
        return (
            f"{self.listing()} Pipes, &&, ||, ;, quotes, globs, `< file`, `2>&1`, `2>/dev/null` and cd work. "
            f"No $variables, $(...), loops, here-documents or background jobs. {writing}."
        )

    def listing(self) -> str:
        names = []
        for entry in dict.fromkeys(self.entries):
            needs = rules()[entry].needs if entry in rules() and not self.lifts(entry) else ""
            if entry not in self.ask:
                names.append(" ".join([entry.removesuffix(" *"), *needs.split()[:1]]))
        asks = f" With a person's approval: {', '.join(self.ask)}." if self.ask else ""
        return f"Allowed programs: {', '.join(names) or 'none'}.{asks}"

    def lifts(self, entry: str) -> bool:
        """Whether the entry sets the built-in rule aside. Nobody adds Python just to ask its version."""
        adds_python = entry.startswith("python") and (entry in self.also or " " in entry)
        return adds_python or entry.endswith(" *")

    def command(self, command: Command) -> str:
        words = self.program(command.words, depth=0) if command.words else []
        setup, parts = "", []
        for index, word in enumerate(words):
            if word.pattern and word.dashed:
                # No `--` protects this glob, so bash itself turns a match such as -delete into ./-delete.
                setup += f'set -- {word.pattern}; _{index}=("${{@/#-/./-}}"); '
                parts.append(f'"${{_{index}[@]}}"')
            else:
                parts.append(word.source())
        parts += [self.redirect(*redirect) for redirect in command.redirects]
        return f"{{ {setup}{' '.join(parts)}; }}" if setup else " ".join(parts)

    def redirect(self, operator: str, target: Word) -> str:
        kind, shown = operator.lstrip("0123456789"), show(f"{operator} {target.text}")
        duplicates = kind == ">&" and target.text in ("1", "2")
        if operator == ">&" and not re.fullmatch("[0-9]*-?", target.text):
            operator = kind = "&>"  # the same, except that bash expands the target of >& twice
        # Input and output never mix: with a file on descriptor 1, >/dev/stdout would empty that file.
        descriptors = ("", "0") if kind[0] == "<" else ("", "1", "2")
        if operator.removesuffix(kind) not in descriptors or (kind.endswith("&") and not duplicates):
            raise Refusal(f"{shown} is not allowed. Use < file, 2>&1, >&2 or >/dev/null.")
        if duplicates:
            return operator + target.text
        if kind == "<<<":
            return f"{operator} {quote(target.text)}"
        if re.match("/dev/(tcp|udp)/", target.text):
            raise Refusal(f"{shown} would open a network connection. Use files in the workspace.")
        if kind != "<" and not self.writes and target.text not in _HARMLESS_TARGETS:
            raise Refusal(
                f"{shown} would write a file. Leave it out to see the output, or write from Python."
            )
        return f"{operator} {target.source()}"

    def program(self, words: Sequence[Word], depth: int) -> list[Word]:
        """Check one program and its arguments, and return the words to run."""
        if depth > MAX_DEPTH:
            raise Refusal(f"Programs are nested more than {MAX_DEPTH} deep. Use a pipeline.")
        first, args = words[0], words[1:]
        if not first.known:
            raise unknown_refusal(first, "the program's name")
        if first.text == "cd" and depth == 0 and (self.entries or self.ask):
            return list(words)
        name = _SYSTEM_FOLDER.sub("", first.text)
        entries = [entry for entry in self.entries if name in entry and _starts(entry, name, args)]
        asked = [entry for entry in self.ask if _mentions(entry, name, args)]
        if not entries and not any(_starts(entry, name, args) for entry in asked):
            raise self.unlisted(first.text, args)
        self.asked += asked
        if name in rules():
            try:
                return [first, *self.arguments(name, args, depth)]
            except Refusal:
                if not asked and not any(map(self.lifts, entries)):
                    raise
        for arg in itertools.takewhile(lambda arg: arg.text != "--", args):
            if arg.dashed and not arg.pattern:
                raise Refusal(f"`{name}` could take {show(arg.text)} for an option. Put `--` before it.")
        return [first, *_verbatim(args)]

    def unlisted(self, name: str, args: Sequence[Word]) -> Refusal:
        if re.match(r"\w+\+?=", name):
            return Refusal(f"{show(name)} sets a variable, which is not allowed. Leave it out.")
        if any(entry.startswith(name + " ") for entry in (*self.entries, *self.ask)):
            name = " ".join([name, *(arg.text for arg in args[:2])])
        others = [entry for entry in self.entries if entry in rules() and name in rules()[entry].instead_of]
        advice = f"Use `{others[0]}`." if others else f"Use Python, or another program. {self.listing()}"
        return Refusal(f"{show(name)} is not an allowed program. {advice}")

    def arguments(self, name: str, args: Sequence[Word], depth: int) -> list[Word]:
        rule, writes = rules()[name], self.writes
        if name == "find":
            return self.find(rule, args, depth)
        if rule.verbatim:
            _check_builtin(name, args)
            return _verbatim(args)
        options, operands = read_options(name, rule, args, writes)
        given = {option.name for option in options}
        if (
            rule.needs
            and not given & {*rule.needs.split(), "--help", "--version"}
            and not (writes and rule.write_options)
        ):
            raise Refusal(f"`{name}` is allowed only with {rule.needs.split()[0]}. {rule.reason}")
        limit = (
            None
            if writes and name == "uniq" and not any(word.many for word in operands)
            else rule.max_operands
        )
        for index, word in enumerate(operands):
            too_many = limit is not None and (word.many or index >= limit)
            if too_many or not re.match(rule.operand_pattern, word.text if word.known else ""):
                raise Refusal(f"{show(word.text)} is not allowed as an argument of `{name}`. {rule.reason}")
        if name == "xargs":
            return [*arrange(rule, options, []), *self.xargs(options, operands, depth)]
        if name == "sed":
            options, operands = _sed(options, operands, writes)
        elif name.endswith("awk") and operands:
            check_awk(_script(name, operands[0]), writes)
            if any(re.search("/inet[46]?/", arg.text) for arg in args):
                raise Refusal(
                    f"`/inet/` makes `{name}` open a network connection. Use files in the workspace."
                )
        return arrange(rule, options, operands)

    def xargs(self, options: Sequence[Option], command: Sequence[Word], depth: int) -> list[Word]:
        for word in (*command, *(value for option in options for value in option.values)):
            if not word.known and not word.pattern:
                raise unknown_refusal(word, "an argument of `xargs`")
        command = list(command) or [Word("echo")]
        replacing = [option for option in options if option.name in ("-I", "-i", "--replace")]
        if replacing:
            marker = replacing[-1].values[0] if replacing[-1].values else Word("{}")
            # The marker must not turn up in the words that checking adds or respells.
            if not marker.known or not marker.text or not all(word.known for word in command):
                raise Refusal("`xargs -I` needs a plain marker and no globs. Use `-I {}` and quote the rest.")
            command = [_fill(word, marker.text, dashed=True, many=False) for word in command]
        # A later -n or -L cancels -I, and then the input is appended after all.
        if not replacing or any(
            option.name in ("-n", "-L", "-l", "--max-args", "--max-lines") for option in options
        ):
            command.append(_XARGS_INPUT)
        checked = [word for word in self.program(command, depth + 1) if word is not _XARGS_INPUT]
        if replacing and any(word.known and marker.text in word.text for word in checked):
            raise Refusal(f"The marker {show(marker.text)} of `xargs` is part of an option. Use `-I {{}}`.")
        return checked

    def find(self, rule: Rule, args: Sequence[Word], depth: int) -> list[Word]:
        listed = allowed_options(rule, self.writes)
        checked: list[Word] = []
        pending = _verbatim(args)[::-1]
        while pending:
            word = pending.pop()
            checked.append(word)
            if not word.known and not word.pattern and (word.dashed or word.text.startswith("-")):
                raise Refusal(
                    f"`find` could take {show(word.text)} for an action. Use `xargs -I{{}} find ./{{}}`."
                )
            if not word.text.startswith("-"):
                continue
            if word.text not in listed:
                raise option_refusal("find", word.text, rule)
            if word.text in ("-exec", "-execdir"):
                checked += self.find_exec(pending, depth)
            elif listed[word.text] and pending:
                if pending[-1].many and not pending[-1].pattern:
                    raise unknown_refusal(pending[-1], f"the value of `{word.text}`")
                checked.append(pending.pop())
        return checked

    def find_exec(self, pending: list[Word], depth: int) -> list[Word]:
        command: list[Word] = []
        while pending and not _ends_exec(command, pending[-1]):
            if not pending[-1].known:  # a value of ; would end the command early
                raise unknown_refusal(pending[-1], "inside `-exec`")
            command.append(pending.pop())
        if not pending or not command or (pending[-1].text == "+" and command[-1].text != "{}"):
            raise Refusal(
                "`-exec` needs a program and an ending: `-exec wc -l {} +` or `-exec wc -l {} \\;`."
            )
        end = pending.pop()
        # What find fills in begins with a starting point, and so never with a dash.
        checked = self.program(
            [_fill(word, "{}", dashed=False, many=end.text == "+") for word in command], depth + 1
        )
        if any(_ends_exec(checked[:index][-1:], word) for index, word in enumerate(checked)):
            raise Refusal("A `;` or `+` inside `-exec` would end it early. Pipe into xargs instead.")
        return [*checked, end]


def _ends_exec(before: Sequence[Word], word: Word) -> bool:
    return word.text == ";" or (word.text == "+" and bool(before) and "{}" in before[-1].text)


def _fill(word: Word, marker: str, *, dashed: bool, many: bool) -> Word:
    if marker not in word.text:
        return word
    return Word(word.text, known=False, many=many, dashed=dashed and word.text.startswith(marker))


def _verbatim(args: Sequence[Word]) -> list[Word]:
    """A glob that starts with a dash is an option with a pattern in it, meant for the program."""
    return [Word(arg.text) if arg.pattern and arg.text.startswith("-") else arg for arg in args]


def _starts(entry: str, name: str, args: Sequence[Word]) -> bool:
    program, *fixed = _SYSTEM_FOLDER.sub("", entry).removesuffix(" *").split()
    return program == name and [Word(word) for word in fixed] == list(args[: len(fixed)])


def _mentions(entry: str, name: str, args: Sequence[Word]) -> bool:
    """Looser than `_starts`, so that `git -C . push` and `git pus?` do not slip past "git push"."""
    program, *fixed = _SYSTEM_FOLDER.sub("", entry).removesuffix(" *").split()
    return program == name and all(any(arg.text == word or not arg.known for arg in args) for word in fixed)


def _script(name: str, word: Word) -> str:
    if not word.known:
        raise unknown_refusal(word, f"the script of `{name}`")
    return word.text


def _sed(options: list[Option], operands: list[Word], writes: bool) -> tuple[list[Option], list[Word]]:
    pieces = [option.values[0] for option in options if option.name in ("-e", "--expression")]
    if not pieces:
        pieces, operands = operands[:1], operands[1:]
    if not pieces:
        return options, operands
    script = "\n".join(_script("sed", piece) for piece in pieces)
    check_sed(script, writes)
    # Given as one piece, the script that sed reads is the very text that was checked.
    others = [option for option in options if option.name not in ("-e", "--expression")]
    return [*others, Option("-e", [], [Word("-e"), Word(script)])], operands


def _check_builtin(name: str, args: Sequence[Word]) -> None:
    """Bash's own printf and test can set and evaluate variables, and through them run commands."""
    if name == "printf" and args:
        form = args[1] if args[0].text == "--" and args[1:] else args[0]
        if not form.known:
            raise unknown_refusal(form, "the format of `printf`")
        if args[0].text.startswith("-v") or re.search("%[-+ #'0-9.*hjlLtz]*n", form.text):
            raise Refusal(f"{show(form.text)} makes `printf` set a variable. Print with %s instead.")
    elif name in ("test", "["):
        for arg in args:
            if arg.text in ("-v", "-R"):
                raise Refusal(f"`{arg.text}` makes `{name}` read a variable. Test files, strings or numbers.")
