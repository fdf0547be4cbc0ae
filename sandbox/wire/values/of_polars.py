"""polars' frames and series, which go as Arrow tables."""

from typing import Any

import polars as pl
import pyarrow as pa

from . import of_pyarrow
from .stream import TAG, CannotCross, Node, Reader, Writer, refusal


def write(writer: Writer, value: Any) -> Node:
    if not isinstance(value, pl.DataFrame | pl.Series):
        raise refusal(value, "Make a polars.DataFrame of it, as .collect() does.")
    frame = value.to_frame() if isinstance(value, pl.Series) else value
    for name, dtype in frame.schema.items():
        if not _survives(dtype):
            raise CannotCross(f"the column {name!r} of polars' type {dtype} cannot cross. Cast it first")
    writer.require_room(int(frame.estimated_size()))
    tag = "polars.Series" if isinstance(value, pl.Series) else "polars.DataFrame"
    return {TAG: tag, "names": frame.columns, "table": of_pyarrow.write(writer, frame.to_arrow())}


def _survives(dtype: Any) -> bool:
    if dtype == pl.Object:  # Arrow would get the objects' addresses
        return False
    try:
        return bool(pl.DataFrame(pl.DataFrame(schema={"a": dtype}).to_arrow()).schema["a"] == dtype)
    except (pa.ArrowException, pl.exceptions.PolarsError):
        return False


def read(reader: Reader, kind: str, node: Node) -> Any:
    table = of_pyarrow.read(reader, "Table", node["table"])
    if any(map(_would_be_expanded, table.schema.types)):
        raise ValueError("it has categories that are not text")
    frame = pl.DataFrame(table)
    frame.columns = node["names"]  # polars renames a column that has no name
    return frame.to_series() if kind == "Series" else frame


def _would_be_expanded(kind: Any) -> bool:
    """Says whether it holds a dictionary that is not of texts, which polars would copy for each row."""
    if pa.types.is_dictionary(kind):
        return str(kind.value_type) not in ("string", "large_string", "string_view")
    return any(_would_be_expanded(kind.field(each).type) for each in range(kind.num_fields))
