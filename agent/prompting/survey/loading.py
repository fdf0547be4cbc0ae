"""Writes the line that loads a table."""

from typing import Any

_MAX_CHARS = 1200
_UNPACKERS = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}
_AS_TEXT = "Too many columns need care, so all load as text: convert those that you use."
_ABOUT_VALUES = (
    "dtype",
    "na_values",
    "parse_dates",
    "date_format",
    "decimal",
    "thousands",
)


def unpacker(path: str) -> str:
    """Returns the module that opens a compressed file. Empty for any other."""
    return _UNPACKERS.get(path.lower().rpartition(".")[2], "")


def has_quick_parser() -> bool:
    """Says whether pandas is older than 3.1, from which on every number is read exactly."""
    from importlib.metadata import distributions

    found = next(iter(distributions(name="pandas")), None)
    return found is not None and tuple(map(int, found.version.split(".")[:2])) < (3, 1)


def with_pandas(reader: str, path: str, options: dict[str, Any], ending: str = "") -> list[str]:
    """Writes the line that loads a table with pandas, after a note if it needs one."""
    notes = []
    if len(repr({name: options[name] for name in _ABOUT_VALUES if name in options})) > _MAX_CHARS:
        options = {name: value for name, value in options.items() if name not in _ABOUT_VALUES}
        options |= {"dtype": "str", "keep_default_na": False, "na_values": [""]}
        notes.append(_AS_TEXT)
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    return [*notes, f"Load it with: df = pd.{reader}({path!r}{arguments}){ending}"]


def with_csv(path: str, options: dict[str, Any], lines_above: int, rows: str) -> str:
    """Writes the line that loads a table with `csv`, where pandas is missing. `rows` is a slice, or ""."""
    source = f"{module}.open({path!r}, 'rt'" if (module := unpacker(path)) else f"open({path!r}"
    source += f", encoding={options['encoding']!r})" if "encoding" in options else ")"
    if lines_above:
        source += f".readlines()[{lines_above}:]"
    settings = {"delimiter": options["sep"]} if "sep" in options else {}
    if settings.get("delimiter") == r"\s+":
        settings = {"delimiter": " ", "skipinitialspace": True}
    for name in ("skipinitialspace", "quotechar", "escapechar", "quoting"):
        settings |= {name: options[name]} if name in options else {}
    settings |= {"fieldnames": options["names"]} if "names" in options else {}
    reader = "reader" if "header" in options and "names" not in options else "DictReader"
    arguments = "".join(f", {name}={value!r}" for name, value in settings.items())
    marks = [f"the {name} mark is {options[name]!r}" for name in ("decimal", "thousands") if name in options]
    comment = f"  # {' and '.join(marks)}" if marks else ""
    return f"Load it with: rows = list(csv.{reader}({source}{arguments})){rows}{comment}"
