"""Finds the cells of a table that a question speaks of.

A preview shows three rows. Of the others a model guesses the spelling and the column, and a wrong guess gives
an empty result or a count of 0, with no error.
"""

import calendar
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from sandbox import Sandbox

from . import surveyor

MENTIONS_HEADING = "Cells that the question may mean:"
_MAX_SHOWN = 3
_TABLE_BYTES = 500_000
_QUESTION_WORDS = 80
_CELL_CHARS = 60
_NAME_CHARS = 200
_WORD = re.compile(r"[\u3040-\u9fff]|\d+(?:[.,]\d+)*|[^\W\d_\u3040-\u9fff]+")
_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?")
_MONTHS = {name.lower(): name[:3].lower() for name in calendar.month_name}
# They say how to answer, and are in some cell of any table that holds sentences.
_COMMON = frozenset(
    """a about above after all amount an and any are as at average be before below between but by come comes
    count csv did difference different do does each file first for from had has have he her highest his how in
    is it its largest last least less list listed long lowest many me more most much name next no not number
    of on one only or other out over s same she sum table than that the their them there these they this three
    time times to top total two under up was were what when where which who whose with year
    years""".split()  # noqa: SIM905
)
_BEFORE_A_KIND = frozenset(["many", "which", "what", "each", "first", "last"])  # "how many games"
_BEFORE_A_BOUND = frozenset(
    ["than", "least", "most", "over", "under", "above", "below", "after", "before", "since"]
)


class _Match(NamedTuple):
    letters: int
    is_whole: bool
    places: range  # among the question's words
    column: str
    text: str  # as the cell spells it
    cell: str


def note(box: Sandbox, question: str) -> str:
    """Names the cells that the question may mean, as conditions on `df`, if only one table can be meant."""
    tables = {
        path: size for path, size in box.list_files().items() if path.lower().endswith((".csv", ".tsv"))
    }
    meant = [path for path in tables if path.rpartition("/")[2] in question] or list(tables)
    if len(meant) != 1 or tables[meant[0]] > _TABLE_BYTES:
        return ""
    found = _conditions(question.replace(meant[0], ""), surveyor.table(box, meant[0]))
    return f"{MENTIONS_HEADING} {'; '.join(found)}" if found else ""


def _conditions(question: str, table: surveyor.TableCells) -> list[str]:
    """Returns a pandas condition for each value that the question names, in the question's order."""
    columns = {name: cells for name, cells in table.cells.items() if len(name) <= _NAME_CHARS}
    asked = _plain(_WORD.findall(question)[:_QUESTION_WORDS])
    headings = {word.rstrip("s") for name in columns for word in _plain(_WORD.findall(name))}
    matches = [
        match
        for column, cells in columns.items()
        for cell in dict.fromkeys(cells)
        for match in _matches(asked, headings, column, cell)
    ]
    chosen: list[_Match] = []
    for match in sorted(matches, key=lambda match: match[:2], reverse=True):
        if len(chosen) < _MAX_SHOWN and all(set(match.places).isdisjoint(each.places) for each in chosen):
            chosen.append(match)
    chosen.sort(key=lambda match: match.places.start)
    return list(dict.fromkeys(filter(None, (_condition(match, table) for match in chosen))))


def _condition(match: _Match, table: surveyor.TableCells) -> str:
    column = f"df[{match.column!r}]"
    cells = table.cells[match.column]
    if match.column in table.numeric:
        # Beside 2,5 the cell 1,234 is not a thousand.
        numbers = (
            cell for name in table.numeric for cell in table.cells.get(name, []) if cell[-1:].isdigit()
        )
        is_plain = _NUMBER.fullmatch(match.cell) and (
            match.cell.isdigit() or all(map(_NUMBER.fullmatch, numbers))
        )
        return f"{column} == {Decimal(match.cell.replace(',', ''))}" if is_plain else ""
    holders = {cell for cell in cells if match.text.casefold() in cell.casefold()}
    if len(match.cell) <= _CELL_CHARS and (match.text == match.cell or len(holders) == 1):
        return f"{column} == {match.cell!r}"
    options = ""
    if any(match.text not in cell for cell in holders):
        options += ", case=False"
    if re.search(r"[\\^$*+?()[\]{}|]", match.text):
        options += ", regex=False"
    return f"{column}.str.contains({match.text!r}, na=False{options})"


def _matches(asked: list[str], headings: set[str], column: str, cell: str) -> Iterator[_Match]:
    """Each run of words that the question and the cell share, if it is likely to be more than chance."""
    words = list(_WORD.finditer(cell))
    plain = _plain([word[0] for word in words])
    for first, word in enumerate(plain):
        for start in (index for index, each in enumerate(asked) if each == word):
            size = 1
            while first + size < len(plain) and asked[start + size : start + size + 1] == [
                plain[first + size]
            ]:
                size += 1
            run = plain[first : first + size]
            is_whole = size == len(plain)
            before = asked[:start][-2:]
            telling = [each for each in run if each not in _COMMON and each.rstrip("s") not in headings]
            letters = sum(len(each.encode()) for each in telling)
            if not any(char.isalpha() for each in run for char in each):
                is_likely = is_whole and letters >= 3 and _BEFORE_A_BOUND.isdisjoint(before)
            elif size > 1:
                named = sum(each not in _COMMON for each in run)
                is_likely = bool(telling) and (named > 1 or is_whole)
            else:
                stands_out = len(plain) <= 2 or word in _MONTHS.values() or _is_a_part(run[0], cell)
                is_kind = not is_whole and not _BEFORE_A_KIND.isdisjoint(before[-1:])
                is_likely = letters >= 3 and (is_whole or len(word) > 1) and stands_out and not is_kind
            if is_likely:
                text = cell[words[first].start() : words[first + size - 1].end()]
                yield _Match(letters, is_whole, range(start, start + size), column, text, cell)


def _is_a_part(word: str, cell: str) -> bool:
    """Says whether the word is a part of the cell, as in "Porto, Portugal", or half of its first part."""
    parts = [_plain(_WORD.findall(part)) for part in re.split(r"[,;/()\n]", cell)]
    return [word] in parts or (len(parts[0]) <= 2 and word in parts[0])


def _plain(words: list[str]) -> list[str]:
    """Puts words in lower case without accents, and shortens a month to its first three letters."""
    decomposed = (unicodedata.normalize("NFKD", word).casefold() for word in words)
    bare = ("".join(char for char in word if not unicodedata.combining(char)) for word in decomposed)
    return [_MONTHS.get(word, word) for word in bare]
