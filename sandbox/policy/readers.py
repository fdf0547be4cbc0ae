"""Programs that need more than a list of options: they only read if they are started in a certain way."""

import re
from collections.abc import Callable, Sequence

from .git import git
from .options import Rule, arities, arrange, launched, read_options, unknown_refusal
from .words import Refusal, Word, show

# Even read-only, SQLite makes two files beside a database in WAL mode. With no log or journal there, the file
# is the whole database and can be read as immutable. As a URI, the name also cannot open a zip archive.
_SQLITE = r"""
uri=:memory:
if [[ $1 && $1 != :memory: ]]; then
    file=$(realpath -e -- "$1") || exit
    uri=${file//%/%25}; uri=${uri//\?/%3f}; uri="file:${uri//\#/%23}?mode=ro"
    if [[ -s $file-wal ]]; then uri+='&readonly_shm=1'
    elif [[ ! -s $file-journal ]]; then uri+='&immutable=1'; fi
fi
shift
exec sqlite3 -safe -readonly -batch -init /dev/null "$uri" "$@"
"""
_DOT_COMMANDS = """.databases .dbinfo .dump .exit .fullschema .header .headers .indexes .indices .mode
    .nullvalue .print .quit .schema .separator .show .table .tables .timer .width"""
# Safe mode lets the zipfile table through, which writes. The others would fail there, less clearly.
_SQL_WRITES = re.compile(
    r"\bzipfile\b|\b(writefile|load_extension|edit)(?=\s*\()"
    r"|\A\s*(alter|attach|delete|drop|insert|update|vacuum)\b",
    re.IGNORECASE,
)


class ReadsSqlFromInput(Refusal):
    """The program would read SQL from its input.

    Input cannot be checked, unless a script first makes an argument of it.
    """


def _tar(rule: Rule, args: Sequence[Word]) -> list[Word]:
    args = list(args)
    if args and args[0].known and re.fullmatch("[A-Za-z]+", args[0].text):  # the old form: tar tzf a.tgz
        letters = args[0].text
        args = args[1:]
        spelled = []
        for letter in letters:
            count = arities(rule.options).get(f"-{letter}", "").count("=")
            spelled += [Word(f"-{letter}"), *args[:count]]
            args = args[count:]
        args = spelled + args
    options, operands = read_options("tar", rule, args, writes=False)
    given = {option.name for option in options}
    if given & {"-x", "--extract", "--get"}:
        reads = given & {"-O", "--to-stdout"}
    else:
        reads = given & {"-t", "--list", "--help", "--version"}
    if not reads:
        raise Refusal(f"`tar` is allowed only with -t, or with -x and -O. {rule.reason}")
    # Otherwise a colon in the archive's name makes tar start a remote shell.
    return [Word("tar"), Word("--force-local"), *arrange("tar", rule, options, operands)]


def _pdftotext(rule: Rule, args: Sequence[Word]) -> list[Word]:
    options, operands = read_options("pdftotext", rule, args, writes=False)
    if operands and not (
        len(operands) == 2 and operands[1] == Word("-") and (operands[0].late or not operands[0].many)
    ):
        raise Refusal(f"`pdftotext` needs one file and then `-`. {rule.reason}")
    return [Word("pdftotext"), *arrange("pdftotext", rule, options, operands)]


def _sqlite(rule: Rule, args: Sequence[Word]) -> list[Word]:
    # To sqlite3, one dash and two are the same.
    args = [Word(arg.text[1:]) if arg.known and re.fullmatch("--[a-z]+", arg.text) else arg for arg in args]
    options, operands = read_options("sqlite3", rule, args, writes=False)
    words = [word for option in options for word in option.words]
    if any(option.name in ("-version", "-help") for option in options):
        return launched("sqlite3", _SQLITE, [Word(""), *words, Word(".quit")])
    for word in (*words, *operands[1:]):
        if not (word.known or word.late):
            raise unknown_refusal(word, "SQL or an option of `sqlite3`")
    if operands and operands[0].many and not operands[0].late:
        raise unknown_refusal(operands[0], "the one database of `sqlite3`")
    if len(operands) < 2:
        raise ReadsSqlFromInput("`sqlite3` needs a database and its SQL: `sqlite3 shop.db 'select ...'`.")
    for option in options:
        if option.name == "-cmd" and len(_statements(option.values[0])) > 1:
            raise Refusal("`-cmd` of `sqlite3` takes one command. Give the others as further arguments.")
    statements = [Word(text) for word in operands[1:] for text in _statements(word)]
    return launched("sqlite3", _SQLITE, [operands[0], *words, *(statements or [Word(".quit")])])


def _statements(word: Word) -> list[str]:
    """Checked arguments for sqlite3, which takes a dot-command only as a whole one."""
    from sqlite3 import complete_statement

    pieces: list[str] = []
    sql = ""
    for line in (word.head if word.late else word.text).split("\n"):
        is_dot = line.lstrip().startswith(".")
        if is_dot and complete_statement(f";{sql}\n".encode(errors="replace").decode()):
            pieces += [sql, line.strip()]
            sql = ""
        else:
            sql += f" {line}" if not sql else f"\n{line}"  # the blank keeps `-- note` from being an option
    pieces = [piece for piece in (*pieces, sql) if piece.strip()]
    for piece in pieces:
        if piece.startswith(".") and piece.split()[0] not in _DOT_COMMANDS.split():
            fault = piece.split()[0]
        elif found := _SQL_WRITES.search(piece):
            fault = found[0].strip()
        else:
            continue
        raise Refusal(
            f"{show(fault)} is not allowed in `sqlite3`, which only reads. Use select, .tables or .schema."
        )
    return pieces


# Each gives all the words to run, the program's name too.
OWN_SYNTAX: dict[str, Callable[[Rule, Sequence[Word]], list[Word]]] = {
    "git": git,
    "pdftotext": _pdftotext,
    "sqlite3": _sqlite,
    "tar": _tar,
}
