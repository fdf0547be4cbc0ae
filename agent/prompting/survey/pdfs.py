"""A PDF's first lines, and which of its pages have no text to extract."""

import itertools
import re
import time
from importlib.util import find_spec
from typing import Any

from pypdf import PageObject, PdfReader

from .lines import preview

_CHECKING_SECONDS = 1  # of processor time
_FEW_CHARS = 200  # a scan may be stamped with a page number or a heading
_STAMP_CHARS = 500  # a court's or an archive's, on a picture that fills the page
_MANY_STRINGS = 30
_SCAN_PIXELS = 400_000  # a page at 72 dots an inch has more
_MAX_RANGES = 12


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    deadline = time.process_time() + _CHECKING_SECONDS
    with open(path, "rb") as file:  # given a name, it would read the whole file
        reader = PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):
            return ["PDF, locked with a password."]
        count = len(reader.pages)
        checked = 0
        start = ""
        scans = []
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
    """Says whether it shows something but holds no text, or holds only a few words beside a large picture."""
    content = stream.get_data() if (stream := page.get_contents()) is not None else b""
    strings = len(re.findall(rb"T[jJ]\s", content))
    draws = re.search(rb"\s(?:Do|BI)\s", content + b" ")
    # Extracting the text is slow. But some programs write a stamp letter by letter.
    max_strings = _STAMP_CHARS if draws and _has_large_picture(page) else _MANY_STRINGS
    if strings > max_strings or (strings and not draws):
        return False
    areas = []

    def measure(operator: bytes, operands: object, matrix: list[float], text_matrix: object) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):
            areas.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    if not (text := page.extract_text(visitor_operand_before=measure).strip()):
        return bool(draws) or len(content) > 1000  # letters that are drawn as outlines
    share = sum(areas) / (abs(page.mediabox.width * page.mediabox.height) or 1)
    return (len(text) < _FEW_CHARS and share > 1 / 3) or (len(text) < _STAMP_CHARS and share > 0.9)


def _has_large_picture(page: PageObject) -> bool:
    def entry(holder: Any, name: str, default: object) -> Any:
        return holder[name] if name in holder else default  # noqa: SIM401 (`get` follows no reference)

    objects = entry(entry(page, "/Resources", {}), "/XObject", {})
    sizes = (entry(objects[name], "/Width", 0) * entry(objects[name], "/Height", 0) for name in objects)
    return any(pixels > _SCAN_PIXELS for pixels in sizes)


def _ranges(numbers: list[int]) -> str:
    """Writes page numbers as ranges, such as "2-4, 7"."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0])
    ]
    named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(named[:_MAX_RANGES]) + (" and more" if len(named) > _MAX_RANGES else "")
