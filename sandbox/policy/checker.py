"""Checks one program and its arguments against a policy, and gives back the words to run."""

import functools
import itertools
import re
from collections.abc import Container, Sequence

from ..guest.libraries import CANNOT_INSTALL
from . import readers, runners
from .git_launcher import FREE_LAUNCHER
from .options import Option, arrange, as_meant, launched, nearest, read_options, rules, unknown_refusal
from .script import MAX_DEPTH
from .verdict import JOBS
from .words import Refusal, Word, show

_SYSTEM_FOLDER = re.compile(r"\A(/usr(/local)?)?/bin/(?=[^/]+\Z)")
_FEW = 8  # programs, which a refusal can list and still be short
_ADVICE = {
    "eval source . exec bash sh dash zsh sudo nice": "Write the commands themselves.",
    "nohup setsid": JOBS,
    "job jobs kill wait fg": "Write `jobs`, or `job read N`, `job wait N` or `job kill N`, alone in a call.",
    "declare typeset local readonly let": "Use name=value, name=(a b) or ((...)); for a table, awk.",
    "curl wget ssh scp ping dig nc": "Use Python for any host that you may reach, or the workspace's files.",
}
_INSTALLS = re.compile(r"(pip3?|python3? -m pip|uv|uv pip|conda|apt|apt-get) (install|add)\b")
_TESTS = re.compile(r"pytest\b|python3? -m (pytest|unittest)\b|npm (run )?test\b")


class Checker:
    """One use of a policy. Its methods raise Refusal."""

    def __init__(
        self, allow: Sequence[str] | None, also: Sequence[str], ask: Sequence[str], writes: bool
    ) -> None:
        self.also = also
        self.ask = ask
        self.writes = writes
        self._named = [*(allow or ()), *also]
        self.entries = [*(_default_programs(writes) if allow is None else ()), *self._named]
        self.asked: list[str] = []
        self._seen: set[str] = set()
        self._has_free_program = False

    def describe(self, missing: Container[str]) -> str:
        if not self.entries and not self.ask:
            return "No programs are allowed."
        writing = "`> file` and options that write are allowed" if self.writes else "No `> file`"
        return (
            f"{self._listing(missing)} Pipes, &&, ||, globs, variables, $(...), loops, if, here-documents, "
            f"`2>&1` and cd work; cd and variables last. No functions or eval. {writing}. {JOBS}"
        )

    def names(self, program: str) -> bool:
        """Whether one of the user's own entries names the program."""
        return any(_split(entry)[0] == program for entry in (*self._named, *self.ask))

    def may_ask(self, program: str) -> bool:
        return any(_split(entry)[0] == _SYSTEM_FOLDER.sub("", program) for entry in self.ask)

    def needs_whole_environment(self) -> bool:
        """Whether the program is given every variable.

        A program that no rule binds gains nothing by a variable, and `printenv` only shows them.
        """
        return self._has_free_program or set() < self._seen <= {"printenv", "env"}

    def program(self, words: Sequence[Word], depth: int) -> list[Word]:
        try:
            return self._program(words, depth)
        except Refusal:
            written = " ".join(word.text for word in words[:5])
            if _INSTALLS.match(written):
                raise Refusal(CANNOT_INSTALL) from None
            if found := _TESTS.match(written):
                policy = f"Policy(also=[{found[0]!r}])"
                advice = f"The user can allow a project's tests with --allow-tests, or {policy}."
                raise Refusal(f"`{found[0]}` is not an allowed program. {advice}") from None
            raise

    def _program(self, words: Sequence[Word], depth: int) -> list[Word]:
        if depth > MAX_DEPTH:
            raise Refusal(f"Programs are nested more than {MAX_DEPTH} deep. Use a pipeline.")
        first = words[0]
        args = words[1:]
        if not first.known:
            raise unknown_refusal(first, "the program's name")
        if first.text == "cd" and depth == 0 and (self.entries or self.ask):
            return list(words)
        name = _SYSTEM_FOLDER.sub("", first.text)
        entries = [entry for entry in self.entries if name in entry and _starts(entry, name, args)]
        asked = [entry for entry in self.ask if _mentions(entry, name, args)]
        granted = [entry for entry in asked if _starts(entry, name, args)]
        if not entries and not granted:
            raise self._unlisted(first.text, args)
        self.asked += asked
        self._seen.add(name)
        if rule := rules().get(name):
            if rule.default_only:
                granted += [entry for entry in entries if entry in self._named]
            else:
                granted = asked + [entry for entry in entries if self._lifts(entry)]
            self._has_free_program |= bool(granted)
            # Some rules change how the program runs, which is not for one that was given a free hand.
            if not (rule.default_only and any(len(_split(entry)) == 1 or name != "git" for entry in granted)):
                try:
                    return self._ruled(first, name, args, depth)
                except Refusal:
                    if not granted:
                        raise
        self._has_free_program = True
        for arg in itertools.takewhile(lambda arg: arg.text != "--", args):
            if arg.dashed and not arg.pattern:
                raise Refusal(f"`{name}` could take {show(arg.text)} for an option. Put `--` before it.")
        if name == "git" and depth == 0:
            return launched(name, FREE_LAUNCHER, as_meant(args))
        return [first, *as_meant(args)]

    def _listing(self, missing: Container[str] = ()) -> str:
        names = []
        for entry in dict.fromkeys(self.entries):
            rule = None if self._lifts(entry) else rules().get(entry)
            if entry not in self.ask and entry.split()[0] not in missing:
                usage = (rule.usage or "".join(rule.needs.split()[:1])) if rule else ""
                names.append(f"{entry.removesuffix(' *')} {usage}".strip())
        asks = ", ".join(entry for entry in self.ask if entry.split()[0] not in missing)
        return f"Allowed programs: {', '.join(names) or 'none'}." + (
            f" With a person's approval: {asks}." if asks else ""
        )

    def _lifts(self, entry: str) -> bool:
        """Whether the entry sets the built-in rule aside. Nobody adds Python just to ask its version."""
        adds_python = entry.startswith("python") and (entry in self.also or " " in entry)
        is_free = entry in self._named and entry in rules() and rules()[entry].default_only
        return adds_python or is_free or entry.endswith(" *")

    def _unlisted(self, name: str, args: Sequence[Word]) -> Refusal:
        if re.match(r"\w+\[.*\]\+?=", name):
            return Refusal(f"{show(name)} sets one element, which is not allowed. Use name+=(value).")
        advice = [
            f"Use `{each}`." for each in self.entries if each in rules() and name in rules()[each].instead_of
        ]
        if forms := [f"`{entry}`" for entry in (*self.entries, *self.ask) if entry.startswith(name + " ")]:
            name = " ".join([name, *(arg.text for arg in args[:2])])
            advice.append(f"Use {' or '.join(forms[:_FEW])}.")
        if len(self.entries) + len(self.ask) <= _FEW:
            advice.append(f"Use Python, or another program. {self._listing()}")
        if name in rules() and rules()[name].writes:
            advice.append("It changes files; do that from Python.")
        advice += [text for names, text in _ADVICE.items() if name in names.split()]
        if not advice:
            advice = [f"Use `{near}`, or Python." for near in nearest(name, self.entries)]
        return Refusal(f"{show(name)} is not an allowed program. {advice[0] if advice else 'Use Python.'}")

    def _ruled(self, first: Word, name: str, args: Sequence[Word], depth: int) -> list[Word]:
        rule = rules()[name]
        writes = self.writes

        def inner(words: Sequence[Word]) -> list[Word]:
            return self.program(words, depth + 1)

        if name == "find":
            return [first, *runners.find(rule, args, writes, inner)]
        if name in readers.OWN_SYNTAX:
            return readers.OWN_SYNTAX[name](rule, args)
        if rule.verbatim:
            _check_builtin(name, args)
            return [first, *as_meant(args)]
        options, operands = read_options(name, rule, args, writes)
        given = {option.name for option in options}
        # Given a file as well, some programs read --version as a bundle of letters, or carry on after it.
        is_met = bool(given & {*rule.needs.split()})
        if given & {"--help", "--version"}:
            is_met = not operands or rule.max_operands == 0
        if rule.needs and not is_met and not (writes and rule.write_options):
            raise Refusal(f"`{name}` is allowed only with {rule.needs.split()[0]}. {rule.reason}")
        if name in runners.AFTER_OPTIONS:
            command = runners.AFTER_OPTIONS[name](options, operands, inner)
            return [first, *arrange(name, rule, options, []), *command]
        limit = (
            None
            if writes and name == "uniq" and not any(word.many for word in operands)
            else rule.max_operands
        )
        for index, word in enumerate(operands):
            if word.late and not word.head and word.many and limit != 0:
                continue  # it may hold options, or nothing
            too_many = limit is not None and ((word.many and not word.late) or index >= limit)
            fits = (word.late and not word.head) or re.match(
                rule.operand_pattern, word.text if word.known else word.head
            )
            if too_many or not fits:
                raise Refusal(f"{show(word.text)} is not allowed as an argument of `{name}`. {rule.reason}")
        if name == "sed":
            options, operands = _sed(options, operands, writes)
        elif name.endswith("awk") and operands:
            from .scripts import check_awk

            check_awk(_script(name, operands[0]), writes)
            if any(re.search("/inet[46]?/", arg.text) for arg in args):
                raise Refusal(
                    f"`/inet/` makes `{name}` open a network connection. Use files in the workspace."
                )
        return [first, *arrange(name, rule, options, operands)]


@functools.cache
def _default_programs(writes: bool) -> list[str]:
    return [name for name, rule in rules().items() if writes or not rule.writes]


def _split(entry: str) -> list[str]:
    return _SYSTEM_FOLDER.sub("", entry).removesuffix(" *").split()


def _starts(entry: str, name: str, args: Sequence[Word]) -> bool:
    program, *fixed = _split(entry)
    return program == name and [Word(word) for word in fixed] == list(args[: len(fixed)])


def _mentions(entry: str, name: str, args: Sequence[Word]) -> bool:
    """Matches an entry more loosely than `_starts`.

    So `git -C . push` and `git pus?` do not slip past "git push".
    """
    program, *fixed = _split(entry)
    return program == name and all(
        any(arg.text == word or not (arg.known or arg.late) for arg in args) for word in fixed
    )


def _script(name: str, word: Word) -> str:
    if not word.known and not word.late:
        raise unknown_refusal(word, f"the script of `{name}`")
    return "" if word.late else word.text


def _sed(options: list[Option], operands: list[Word], writes: bool) -> tuple[list[Option], list[Word]]:
    from .scripts import check_sed  # its patterns take as long to compile as the rest of the policy to load

    pieces = [option.values[0] for option in options if option.name in ("-e", "--expression")]
    if not pieces:
        pieces = operands[:1]
        operands = operands[1:]
    if not pieces or any(piece.late for piece in pieces):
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
        if not form.known and not form.late:
            raise unknown_refusal(form, "the format of `printf`")
        if args[0].text.startswith("-v") or (form.known and re.search("%[-+ #'0-9.*hjlLtz]*n", form.text)):
            raise Refusal(f"{show(form.text)} makes `printf` set a variable. Use name=$(printf ...).")
    elif name in ("test", "["):
        for arg in args:
            if arg.text in ("-v", "-R"):
                raise Refusal(f"`{arg.text}` makes `{name}` read a variable. Use [[ ... ]].")
