"""What the model is told of its sandbox: the date, what is installed, and the files."""

import contextlib
from datetime import datetime

from sandbox import Sandbox
from sandbox.text import printable

from . import withheld
from .messages import Notes
from .names import FILES_HEADING, MOST_NAMES, listed, quoted, top_first
from .sizes import Count, within
from .tables import describe_table

_NOT_UTF8 = "Not UTF-8, so its columns are unknown. Reading it needs encoding= (gb18030, utf-16, cp1252...)."
_PREVIEW_CHARS = 1800  # for all files together
_LINE_CHARS = 200
_HEAD_BYTES = 64_000
_TABLE_BYTES = 2_000_000  # a row of totals is at the very end


class Briefing:
    """What there is to tell of one sandbox."""

    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.packages = box.packages()
        self.facts = facts(box)

    def files(self) -> str:
        return files(self.box, self.packages)

    def inventory(self, told: Notes, tokens: int, count: Count) -> str:
        """For a model that no longer sees earlier steps, and of the prefaces only what is in `told`."""
        lines = [] if today() == told.get("date") else [today()]
        with contextlib.suppress(OSError):  # a snippet can break the session so that it cannot say
            names = ", ".join(f"{name[:60]} ({kind[:60]})" for name, kind in self.box.variables().items())
            lines.append(
                within(f"[sandcell] Variables that exist now: {names or 'none'}.", tokens // 2, count)
            )
        if (listing := self.files()) == told.get("files", ""):
            listing = ""
        elif not listing or count("\n".join([*lines, listing])) > tokens:
            listing = f"Files: {listed(self.box.list_files()) or 'none'}\n{withheld.note(self.box)}"
        return within("\n".join([*lines, listing]).strip(), tokens, count)


def today() -> str:
    return f"Today is {datetime.now().astimezone():%A, %Y-%m-%d, in time zone %Z (UTC%z)}."


def libraries(box: Sandbox) -> str:
    named = (f"{name} {version}".strip() for name, version in box.versions().items())
    return ", ".join(["the standard library", *named])


def facts(box: Sandbox) -> str:
    """What holds for as long as the sandbox does, and so can stand in the system prompt."""
    limits = box.limits
    lines = [
        f"Python has {libraries(box)}. There is no network.",
        f"A step gets {limits.timeout:g} s, {limits.memory_mb} MB of memory, {limits.disk_mb} MB of disk "
        f"and {limits.output_chars} characters of output.",
        box.policy.describe(),
    ]
    if functions := box.describe_functions():
        lines.append(f"Python code can call these functions without importing them:\n{functions}")
    return "\n".join(lines)


def files(box: Sandbox, packages: list[str]) -> str:
    sizes = box.list_files()
    shown = top_first(sizes)[:MOST_NAMES]
    lines, room = [FILES_HEADING] if sizes else [], _PREVIEW_CHARS
    for path in shown:
        lines.append(f"{quoted(path)} ({sizes[path]} bytes)")
        if room > 0:
            preview = _preview(box, path, sizes[path], len(shown) == 1, "pandas" in packages)
            lines += preview
            room -= sum(map(len, preview))
    if len(sizes) > len(shown):
        lines.append(f"... and {len(sizes) - len(shown):,} more files")
    elif len(sizes) > 1:  # ending on a preview makes a small model take that file for the question's subject
        lines.append(f"The directory has {len(sizes)} files in all.")
    return "\n".join(filter(None, [*lines, withheld.note(box)]))


def _preview(box: Sandbox, path: str, size: int, alone: bool, has_pandas: bool) -> list[str]:
    is_table = path.lower().endswith((".csv", ".tsv"))
    try:
        head = box.read_file(path, head=_TABLE_BYTES if is_table else _HEAD_BYTES)
    except OSError:
        return []
    text = head[:_HEAD_BYTES].decode("utf-8-sig", errors="replace")
    skipped, notes = 0, list[str]()
    if is_table and "\0" not in text:  # separators and digits are the same in GBK, Big5 and cp1252
        skipped, notes = describe_table(path, head, size <= _TABLE_BYTES, has_pandas, alone)
    if "\0" in text or "\ufffd" in text[:-1]:  # the head may end inside a character
        return [f"  {printable(note)}" for note in (_NOT_UTF8, *notes)] if is_table else []
    lines = text.splitlines()
    first = [f"  > {printable(line[:_LINE_CHARS])}" for line in lines[: skipped + (4 if alone else 2)]]
    return [*first, *["  > ..."] * (len(lines) > len(first)), *(f"  {printable(note)}" for note in notes)]
