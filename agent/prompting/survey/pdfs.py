"""A PDF's first lines, and which of its pages have no text to extract."""

import itertools
import re
import time
from importlib.util import find_spec

from pypdf import PageObject, PdfReader

from .lines import preview

_CHECKING_SECONDS = 1  # of processor time
_FEW_CHARS = 200  # a scan may be stamped with a page number or a heading
_MANY_STRINGS = 30
_MOST_RANGES = 12


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    deadline = time.process_time() + _CHECKING_SECONDS
    with open(path, "rb") as file:  # given a name, it would read the whole file
        reader = PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):
            return ["PDF, locked with a password."]
        count, checked, start, scans = len(reader.pages), 0, "", []
        for checked, page in enumerate(reader.pages, 1):
            if _is_scan(page):
                scans.append(checked)
            elif not start:
                start = page.extract_text().strip()
            if time.process_time() > deadline:
                break
        if scans and not start:  # a slide may have few words over a large picture
            start = reader.pages[scans[0] - 1].extract_text().strip()
    rest = [f"Pages after {checked:,} were not checked for scans."] if checked < count else []
    if not start:
        return [f"PDF, {count:,} pages, with no text: it may be a scan.", *rest]
    how = f"pdfplumber.open({path!r}).pages, each with extract_text() and extract_tables()"
    how = how if find_spec("pdfplumber") else f"pypdf.PdfReader({path!r}).pages, each with extract_text()"
    lines = [
        *preview(start, 0, 4 if alone else 2, more=count > 1),
        f"PDF, {count:,} pages. Read it with {how}.",
    ]
    if scans:
        lines.append(
            f"{len(scans):,} of the pages ({_ranges(scans)}) are pictures with little or no text: they may "
            "be scans. What they show is not in the extracted text, so say that you could not read them."
        )
    return [*lines, *rest]


def _is_scan(page: PageObject) -> bool:
    """Whether it shows something but holds no text, or holds only a few words beside a large picture."""
    content = stream.get_data() if (stream := page.get_contents()) is not None else b""
    strings = len(re.findall(rb"T[jJ]\s", content))
    draws = re.search(rb"\s(?:Do|BI)\s", content + b" ")
    if strings > _MANY_STRINGS or (strings and not draws):  # extracting the text is slow
        return False
    areas = []

    def measure(operator: bytes, operands: object, matrix: list[float], text_matrix: object) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):
            areas.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    if not (text := page.extract_text(visitor_operand_before=measure).strip()):
        return bool(draws) or len(content) > 1000  # letters that are drawn as outlines
    return len(text) < _FEW_CHARS and sum(areas) * 3 > abs(page.mediabox.width * page.mediabox.height)


def _ranges(numbers: list[int]) -> str:
    """Such as "2-4, 7"."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0])
    ]
    named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(named[:_MOST_RANGES]) + (" and more" if len(named) > _MOST_RANGES else "")
