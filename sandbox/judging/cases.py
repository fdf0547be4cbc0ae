"""What a program is tried on, and the forms in which a caller may write that."""

import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..limits import input_bytes
from ..wire.messages import MAX_CASE_OUTPUT, PROGRAM_FILE

_ASSERTION = re.compile(r"^[ \t]*assert[ (]", re.MULTILINE)


@dataclass(frozen=True)
class Case:
    """One run of a program. It passes if the program exits with 0, and `expected` and `test` are met.

    Attributes:
        stdin: the program's standard input.
        expected: its standard output, or None for any. With your own comparison, it may be any object.
        test: Python code, such as assertions, that must run to its end after the program has.
        files: files to put in the case's folder first, by their paths there.
        fetch: paths in that folder to read afterwards.
    """

    stdin: str | bytes = ""
    expected: Any = None
    test: str | None = None
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    fetch: Sequence[str] = ()

    def __post_init__(self) -> None:
        input_bytes(self.stdin)
        if not isinstance(self.test, str | None):
            raise TypeError(f"A case's test must be Python code, not {type(self.test).__name__}.")
        if self.test is not None and not self.test.strip():
            raise ValueError("A case's test is empty, so any program would pass it.")
        if isinstance(self.fetch, str):
            raise TypeError("fetch takes a list of paths, not one string.")
        if PROGRAM_FILE in self.files:
            raise ValueError(f"{PROGRAM_FILE} is the program's own file. Give the case's file another name.")


Cases = Iterable[Case | Sequence[Any]]  # pairs and Case objects, or a list of those for each program


def for_each_program(cases: Cases, count: int) -> list[list[Case]]:
    """Takes the cases of all `count` programs, or a list for each. Raises TypeError or ValueError."""
    items = _as_list(cases)
    if not items and count:
        raise ValueError("There are no cases, so any program would pass.")
    if any(map(_is_one_case, items)):
        return [_as_cases(items)] * count
    lists = [_as_cases(_as_list(each)) for each in items]
    if len(lists) != count:
        raise ValueError(f"There are {count} programs, but lists of cases for {len(lists)}.")
    if [] in lists:
        raise ValueError(f"The program at index {lists.index([])} has no cases, so it would pass unseen.")
    return lists


def require_comparable(case: Case) -> None:
    """Raises TypeError or ValueError unless `same_output` could find the case's expected output."""
    if not isinstance(case.expected, str | bytes | None):
        kind = type(case.expected).__name__
        raise TypeError(f"An expected output must be text or bytes, not {kind}, unless you give compare=.")
    if len(case.expected or "") > MAX_CASE_OUTPUT:
        raise ValueError(f"An expected output holds at most {MAX_CASE_OUTPUT >> 20} MB.")


def same_output(output: bytes, expected: str | bytes) -> bool:
    """Whether they are the same but for white space at the ends of lines, and blank lines at the end."""
    wanted = expected.encode(errors="surrogateescape") if isinstance(expected, str) else expected
    if output.rstrip() == wanted.rstrip():
        return True
    lines = itertools.zip_longest(io.BytesIO(output), io.BytesIO(wanted), fillvalue=b"")
    return all(ours.rstrip() == theirs.rstrip() for ours, theirs in lines)


def _as_list(items: object) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise _not_a_case(items)
    return list(items)


def _is_one_case(item: object) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str | bytes)
    return is_pair or isinstance(item, Case)


def _as_cases(items: list[Any]) -> list[Case]:
    for item in items:
        if not _is_one_case(item):
            raise _not_a_case(item)
        if isinstance(item, list) and all(isinstance(text, str) and _ASSERTION.search(text) for text in item):
            raise TypeError(
                f"{repr(item)[:60]} could be two tests, or an input and its output. "
                "Write Case(test=...) for each test, or the pair as a tuple."
            )
        if not isinstance(item, Case) and item[1] is None:
            raise TypeError("A pair's expected output is None. To accept any output, write Case(stdin).")
    return [item if isinstance(item, Case) else Case(*item) for item in items]


def _not_a_case(item: object) -> TypeError:
    return TypeError(
        "cases takes a list of (stdin, expected) pairs and Case objects, or one such list for each program. "
        f"For assertions, write Case(test=...). It was given {repr(item)[:60]}"
    )
