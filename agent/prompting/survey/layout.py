"""Finds the table among a file's rows: its header, and the rows that are not data.

A row is left out only if the file shows that it is no data. Any other doubt is told, and the row stays.
"""

import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from itertools import islice, takewhile

from .cells import amounts, filled, is_blank, is_date_or_time, is_number, is_year, kind, show
from .strays import RowPattern, may_sign_off

Rows = list[list[str]]
_MAX_TITLE_ROWS = 60
_MAX_SUBTOTALS = 20
_MAX_FOOT_ROWS = 5
_MAY_BE_DATA = "If the first row is data and not a header, add header=None."
_TOTALS = (
    r"(?:grand |sub[- ]?)?totals?|sum|summe|zwischensumme|gesamt(?:summe)?|insgesamt|totale"
    r"|total g[ée]n[ée]ral|sous-total|suma|razem|toplam|итого|всего|[合总總小共][计計]|합계|총계|소계"
)
_is_total = re.compile(f"(?:{_TOTALS}) ?[:：]?", re.IGNORECASE).fullmatch
_may_be_total = re.compile(f"(?:{_TOTALS})(?:\\W.*)?|.*\\W(?:{_TOTALS})\\W?", re.IGNORECASE).fullmatch
_names_a_total = re.compile("total|sum|gesamt|razem|toplam|итого|всего|[计計계]").search
_opens_a_remark = re.compile(
    r"[#*`†©]|\W+$|\(\d+ rows?\b|(?:sources?|notes?|quelle|注|备注|(?:数据)?来源) ?[:：]", re.IGNORECASE
).match


class TableLayout:
    """The place of the header and the data among a file's rows.

    `rows` hold stripped cells. If they are not `whole`, the last few are the file's last if `has_end`.

    `sums` are the rows that a workbook's own formulas show to be totals.
    """

    def __init__(
        self,
        rows: Rows,
        whole: bool,
        has_end: bool = True,
        header: int | None = None,
        sums: Collection[int] = (),
    ) -> None:
        self.rows = rows
        self.whole = whole
        self._sums = sums
        self.notes: list[str] = []
        self.skipped: list[int] = []  # a row of units, and totals that have data below them
        self.has_units = False
        self.start, self.has_header = self._find_start() if header is None else (header, True)
        self.first = self.start + 1 if self.has_header else self.start
        self.end = len(rows)
        self.width = max(len(row) for row in rows[self.start : self.start + 20])
        if header is None and self.has_header and self.start:
            self._note_row_above()
        if has_end:
            self._find_end()
            self._find_signatures()
        else:
            self.notes.append("Its end was not examined: look for a row of totals before adding up.")
        self._find_totals(has_end)
        self._find_units()
        if has_end:
            self._note_last_rows()
        self._note_strays()

    @property
    def body(self) -> Rows:
        if not self.skipped:
            return self.rows[self.first : self.end]
        return [self.rows[index] for index in range(self.first, self.end) if index not in self.skipped]

    def _find_start(self) -> tuple[int, bool]:
        rows = self.rows
        counts = Counter(filled(row) for row in rows[:300] if any(row) and not row[0].startswith("#"))
        usual = max(counts, key=lambda count: (counts[count] * min(count, 2), count), default=1)
        top = next(index for index, row in enumerate(rows) if any(row))
        for index in range(top, min(len(rows), top + _MAX_TITLE_ROWS)):
            if not any(row := rows[index]):
                continue
            below = [each for each in rows[index + 1 : index + 200] if any(each)]
            if index + 1 < len(rows) and below and self._is_title(index, usual, below):
                continue
            if not _is_data(row, below):
                if below and not any(kind(cell) for each in below[:30] for cell in each):
                    self.notes.append(_MAY_BE_DATA)
                elif all(map(is_date_or_time, filter(None, row))) and row[0]:
                    self.notes.append(f"The header holds only dates. {_MAY_BE_DATA}")
                return index, True
            # Data, so what was passed over last may be a header that leaves columns unnamed.
            above = next((at for at in reversed(range(index)) if any(rows[at])), None)
            if above is not None and (filled(rows[above]) > 1 or len(rows[above]) == len(row) == 2):
                return above, True
            self.notes.append("The first row looks like data, not a header. If it is one, use header=0.")
            while index and any(rows[index - 1]) and len(rows[index - 1]) == len(row) > 2:
                index -= 1  # with no header below it, a row of one cell is no title
            return index, False
        return top, True

    def _is_title(self, index: int, usual: int, below: Rows) -> bool:
        row = self.rows[index]
        count = filled(self.rows[index])
        is_marked = row[0].startswith("#") and not below[-1][0].startswith("#")
        if is_marked and (len(row) != len(below[-1]) or (row[0][:2] == "# " and below[0][0][:1] == "#")):
            return True  # a comment
        next_is_header = len(below) > 1 and not _is_data(below[0], below[1:])
        if not any(self.rows[index + 1]) and next_is_header and filled(below[0]) >= count:
            # Above a gap. But words may follow a header's gap too, and some files have a gap after each row.
            has_kinds = any(map(kind, below[1]))
            if (has_kinds or count < usual) and (count < usual or any(self.rows[index + 2 : index + 4][-1])):
                return True
        if next_is_header and any(map(is_date_or_time, row)) and _is_full_header(below):
            return True  # the day of a report, or the period that it covers
        if _is_data(row, below) and count > 1:
            return False
        named = count if row[0] else count + 1  # a header may leave its first column unnamed
        if named >= usual and (count > 1 or usual == 1 or not next_is_header):
            return False
        return count == 1 or count * 2 <= usual or (next_is_header and any(map(kind, below[1])))

    def _note_row_above(self) -> None:
        """Notes a row above the header that may be part of it: it is as full, or a name comes twice."""
        above = self.rows[self.start - 1]
        header = self.rows[self.start]
        names = list(filter(None, header))
        if filled(above) > 1 and (filled(above) >= len(names) or len(set(names)) < len(names)):
            self.notes.append(f"Left out: the row above the header, {_shown(above)}. It may be part of it.")

    def _find_end(self) -> None:
        """Takes off the empty rows and remarks at the end."""
        rows = self.rows
        end = len(self.rows)
        remark_cells = 1 if self.width > 1 else 0  # in a table of one column, a row of one cell is data
        while end > self.first and filled(rows[end - 1]) <= remark_cells:
            end -= 1
        if end == self.first:  # no row is fuller, so these are the data
            end = max((at + 1 for at in range(end, len(rows)) if any(rows[at])), default=end)
        firsts = [row[0] for row in rows[self.first : end][:200] if row and row[0]]
        is_typed = len(firsts) > 1 and all(map(kind, firsts))
        words = max((len(cell.split()) for cell in firsts), default=1)
        apart = end > self.first and any(map(_is_total, rows[end - 1]))
        has_gaps = not all(map(any, rows[self.first : end][:200]))
        kept = end
        for index in range(end, len(rows)):
            if not (cell := next(filter(None, rows[index]), "")):
                apart |= not has_gaps
                continue
            # With all its separators, a long name is a row like the others.
            is_sentence = len(cell.split()) >= (2 if is_typed else 2 * words + 2)
            is_sentence &= is_typed or len(rows[index]) == 1
            is_marked = _opens_a_remark(cell) and not any(map(_opens_a_remark, firsts))
            is_words = not is_number(cell) and kind(cell) != "date" and index not in self._sums
            is_remark = (apart and (" " in cell or not cell.isascii())) or is_sentence
            if is_words and cell == rows[index][0] and (is_remark or is_marked):
                apart = True
            else:
                kept = index + 1
        self.end = kept
        if remarks := [next(filter(None, row)) for row in rows[kept:] if any(row)]:
            self.notes.append(f"Left out: remarks at the end, from {show(remarks[0])}.")
        elif empty := sum(map(bool, rows[kept:])):
            self.notes.append(f"Left out: {empty:,} empty rows at the end.")
        elif kept > end and (len(last := rows[kept - 1]) == 1 < self.width or last[0].count(" ") > 2):
            self.notes.append(f"The last row, {show(last[0])}, has one cell: it may be a remark.")

    def _filled_rows(self, indexes: range, most: int) -> list[int]:
        return list(islice((at for at in indexes if any(self.rows[at]) and at not in self.skipped), most))

    def _foot(self) -> tuple[list[int], RowPattern]:
        """Returns the last few rows from the bottom up, and the pattern of those above them."""
        last = self._filled_rows(range(self.end - 1, self.first - 1, -1), 50)
        size = min(_MAX_FOOT_ROWS, len(last) // 2)
        # Rows with a number in them are data or totals, and so show the pattern.
        foot = list(takewhile(lambda at: not any(map(is_number, self.rows[at])), last[:size])) or last[:1]
        return foot, RowPattern([self.rows[at] for at in last[len(foot) :]])

    def _find_signatures(self) -> None:
        """Takes off last rows such as "Checked by, , Dee"."""
        foot, pattern = self._foot()
        if signed := list(takewhile(lambda at: pattern.is_signature(self.rows[at]), foot)):
            self.notes.append(f"Left out: remarks at the end, from {_shown(self.rows[signed[-1]])}.")
            self.end = signed[-1]
            while not any(self.rows[self.end - 1]):
                self.end -= 1

    def _note_last_rows(self) -> None:
        foot, pattern = self._foot()
        odd = list(takewhile(lambda at: pattern.is_broken_by(self.rows[at]), foot))
        odd += [at for at in foot if may_sign_off(self.rows[at])]
        if odd and not any(note.startswith("The last row") for note in self.notes):
            shown = _shown(self.rows[min(odd)])
            which = f"The last row, {shown}, is" if min(odd) == foot[0] else f"The rows from {shown} on are"
            self.notes.append(f"{which} loaded, but unlike the others: leave out what is a remark.")

    def _find_units(self) -> None:
        top = self._filled_rows(range(self.first, self.end), 50)
        if not self.has_header or len(top) < 2:
            return
        row = self.rows[top[0]]
        pattern = RowPattern([self.rows[at] for at in top[1:]])
        if pattern.are_units(row):
            pairs = zip(self.rows[self.start], row, strict=False)
            units = [f"{show(name)} in {show(unit)}" for name, unit in pairs if unit.strip("-–—")]
            self.notes.append(f"Left out: the row of units below the header, with {', '.join(units[:12])}.")
            self.skipped = sorted([top[0], *self.skipped])
            self.has_units = True
        elif pattern.has_words_for_values(row) or RowPattern([self.rows[at] for at in top[2:]]).are_units(
            row
        ):
            self.notes.append(
                f"The first row, {_shown(row)}, is loaded, but has words where the others have values: "
                "it may hold units, or more of the header."
            )

    def _find_totals(self, has_end: bool) -> None:
        rows = self.rows
        span = range(self.first, self.end)
        suspects = [index for index in span if _names_a_total("".join(rows[index]).lower())]
        labels = {at: label for at in suspects if (label := _label(rows[at]))}
        proved = [index for index in self._sums if index in span] if len(self._sums) <= _MAX_SUBTOTALS else []
        labels |= {index: next(filter(None, rows[index]), "") for index in proved}
        if self.whole and len(labels) <= _MAX_SUBTOTALS:
            data = [index for index in span if index not in labels and any(rows[index])]
            for index in (at for at in labels if _is_total(labels[at]) and at not in self._sums):
                previous = max((at for at in labels if at < index), default=-1)
                group = [at for at in data if previous < at < index]
                least = 1 if len(labels) > 1 or "total" in labels[index].lower() else 2  # Sum is a place too
                if any(self._adds_up(index, parts, least) for parts in (group, data)):
                    proved.append(index)
        elif has_end and not self.whole and (final := self.end - 1) not in proved:
            # Too long to add up here. But no row of data outweighs hundreds of others and is named so.
            is_total = _is_total(labels.get(final, "")) and self._outweighs_the_rest(final)
            if is_total:
                proved.append(final)
        if proved:
            self.notes.append(
                f"Left out: the row {show(labels[proved[0]])}, which adds up the others."
                if len(proved) == 1
                else f"Left out: {len(proved)} rows of totals, which add up the others."
            )
            while self.end > self.first and (self.end - 1 in proved or not any(rows[self.end - 1])):
                self.end -= 1
            self.skipped = sorted(index for index in proved if index < self.end)
        if doubtful := [label for index, label in labels.items() if index not in proved]:
            self.notes.append(
                f"Rows such as {show(doubtful[-1])} are loaded, but may be totals or subtotals: "
                "if so, leave them out of sums."
            )
        elif self.whole and has_end and not proved and len(span) > 2:
            last = rows[span[-1]]
            if not is_number(last[0] if last else "") and self._adds_up(span[-1], list(span[:-1]), least=2):
                label = show(next(filter(None, last)))
                self.notes.append(f"The last row, {label}, is the sum of the others: it may be a total.")

    def _adds_up(self, index: int, parts: list[int], least: int = 1) -> bool:
        """Says whether, in some column, that row holds the sum of those."""
        for column, cell in enumerate(self.rows[index][:30]):
            if not any(totals := amounts(cell)):
                continue
            cells = [row[column] for at in parts if column < len(row := self.rows[at])]
            if len(parts) > 1000 and _is_exceeded(cell, cells):  # as most last rows are, which saves time
                continue
            counted = [(amounts(text), count) for text, count in Counter(cells).items()]
            for reading, total in enumerate(totals):
                numbers = [(number, count) for both, count in counted if (number := both[reading])]
                if total and sum(count for _, count in numbers) >= least:
                    error = abs(sum(number * count for number, count in numbers) - total)
                    if error <= _rounding(total, len(parts)):
                        return True
        return False

    def _outweighs_the_rest(self, index: int) -> bool:
        for column, cell in enumerate(self.rows[index][:30]):
            cells = [row[column] for row in self.rows[self.first : index][:1000] if column < len(row)]
            readings = list(zip(*map(amounts, cells), strict=True)) if any(amounts(cell)) else []
            for total, parts in zip(amounts(cell), readings, strict=False):
                sizes = [abs(part) for part in parts if part]
                if total and len(sizes) >= 300 and total >= sum(sizes):
                    return True
        return False

    def _note_strays(self) -> None:
        body = self.body
        if any(row and not any(row) for row in body):
            self.notes.append("Some rows are empty: leave them out of counts.")
        if self.has_header and self.width > 1 and self.rows[self.start] in body:
            self.notes.append("The header comes again among the rows: leave those out.")
            return
        for index in [at for at in range(1, len(body) - 2) if not any(body[at]) and any(body[at + 1])][:20]:
            row = body[index + 1]
            above = [each for each in body[max(index - 20, 0) : index] if any(each)]
            if above and any(map(is_number, above[-1])) and not any(map(kind, row)) and any(body[index + 2]):
                self.notes.append(f"Another table may start at {show(next(filter(None, row)))}, after a gap.")
                return


def _shown(row: list[str]) -> str:
    return show(", ".join(filter(None, row)))


def _is_full_header(rows: Rows) -> bool:
    """Says whether the first names every column with a word, over numbers or dates."""
    pattern = RowPattern(rows[1:30])
    is_words = all(rows[0]) and not any(kind(cell) or is_blank(cell) for cell in rows[0])
    is_distinct = len(set(rows[0])) == len(rows[0]) > 1
    return (
        is_words and is_distinct and pattern.has_words_for_values(rows[0]) and not pattern.are_units(rows[0])
    )


def _label(row: list[str]) -> str:
    """Returns the words that may make it a row of totals. Such a row says little else."""
    words = [cell for cell in row if not is_blank(cell) and not kind(cell) and cell != "-"]
    return next(filter(_may_be_total, words), "") if len(words) <= 2 and filled(row) > len(words) else ""


def _is_exceeded(total: str, cells: list[str]) -> bool:
    """Says whether the first few already come to more, however they are read, and none can take away."""
    if re.search("[-(−]", "".join(cells)):
        return False
    first = [amounts(cell) for cell in cells[:200]]
    return all(
        sum(both[reading] or 0 for both in first) > value * 2
        for reading, value in enumerate(amounts(total))
        if value
    )


def _rounding(total: Decimal, parts: int) -> Decimal:
    """Returns how far a true total may lie from the sum of its parts as they are written."""
    exponent = total.as_tuple().exponent
    if not isinstance(exponent, int) or exponent >= 0:
        return Decimal(0)
    return max(min(Decimal(1).scaleb(exponent) * parts / 2, abs(total) / 2000), abs(total).scaleb(-12))


def _is_data(row: list[str], below: Rows) -> bool:
    """Says whether it is like the rows below in every column where a name would stand out."""
    alike = []
    for column, cell in enumerate(row[:60]):
        others = [each[column] for each in below[:30] if column < len(each) and not is_blank(each[column])]
        usual, count = (Counter(map(kind, others)).most_common(1) or [("", 0)])[0]
        if is_blank(cell) or not usual or count * 2 <= len(others):
            continue
        if kind(cell) != usual or (is_year(cell) and not any(map(is_year, others))):
            return False
        alike.append(cell)
    if not below:
        return any(map(is_date_or_time, row)) or (any(map(is_number, row)) and not any(map(is_year, row)))
    if not alike and not any(map(kind, below[0])):  # among words, a value comes again and a name does not
        shared = [sum(bool(a) and a == b for a, b in zip(row, each, strict=False)) for each in below]
        return 0 < max(shared) <= len(row) // 2
    is_matrix = not row[0] and all(each[0] for each in below)
    return bool(alike) and not is_matrix
