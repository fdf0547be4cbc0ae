"""docs/security.md says of every source file whether it is trusted, and where trusted code imports the rest."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "security.md").read_text(encoding="utf-8")


def listed_under(heading):
    """The paths in the first column of the table below a heading."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return [path for cell in cells for path in re.findall(r"`([^`]+)`", cell)]


def files_of(entry):
    found = ROOT.glob(f"{entry}**/*" if entry.endswith("/") else entry)
    sources = (path for path in found if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in sources if path.name != "py.typed"}


def imports_of(file):
    """Every module that a file imports, by statement or by `__import__(f"{__package__}...")`."""
    text = (ROOT / file).read_text(encoding="utf-8")
    package = ".".join(Path(file).parts[:-1])
    yield from (package + rest for rest in re.findall(r"\{__package__\}([\w.]+)", text))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


TRUSTED = listed_under("What is trusted")
NOT_TRUSTED = listed_under("What no promise rests on")
SEAMS = listed_under("Where the two meet")


def test_every_source_file_is_listed_once():
    listed = [file for entry in TRUSTED + NOT_TRUSTED for file in files_of(entry)]
    unlisted = sorted((files_of("sandbox/") | files_of("agent/")).difference(listed))
    assert not unlisted, (
        f"Add these files, or their folder, to a table in docs/security.md: {unlisted}. "
        'If a fault in one could break a promise, that is "What is trusted"; otherwise "What no promise rests on".'
    )
    assert len(listed) == len(set(listed)), "Two entries in docs/security.md cover the same file."


def test_every_entry_names_something():
    stale = [entry for entry in TRUSTED + NOT_TRUSTED + SEAMS if not files_of(entry)]
    assert not stale, f"Remove or rename these entries in docs/security.md: {stale}"


def test_trusted_code_imports_the_rest_only_at_the_listed_seams():
    outside = tuple(entry.replace("/", ".") for entry in NOT_TRUSTED)
    trusted = {file for entry in TRUSTED for file in files_of(entry) if file.endswith(".py")}
    found = {file for file in trusted if any(f"{name}.".startswith(outside) for name in imports_of(file))}
    assert found == set(SEAMS), (
        'The table "Where the two meet" in docs/security.md must list exactly the trusted files that import '
        f"untrusted ones. Remove the import or add a row: {sorted(found - set(SEAMS))}. "
        f"Remove the row: {sorted(set(SEAMS) - found)}."
    )
