"""pandas' frames, series, indexes, arrays and scalars. Only columns that pyarrow holds need pyarrow."""

import re
from datetime import UTC
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from .scalars import parse_zone, spell_zone
from .stream import ITEM_BYTES, TAG, CannotCross, Node, Reader, Writer, expect, refusal

_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
_MASKED |= dict.fromkeys("iu", pd.arrays.IntegerArray)
_FREQUENCY = re.compile(r"[\w-]{1,40}", re.ASCII)
_MAX_BLOCKS = 100  # pandas warns of a frame whose columns lie in more


def write(writer: Writer, value: Any) -> Node:
    if isinstance(value, pd.DataFrame):
        writer.require_room(int(value.memory_usage(index=False).sum()) if len(value) > 100_000 else 0)
        labels = {name: writer.node(getattr(value, name)) for name in ("attrs", "index", "columns")}
        arrays = [_write_column(writer, name, column) for name, column in value.items()]
        return {TAG: "pandas.DataFrame", **labels, "arrays": arrays}
    if isinstance(value, pd.Series):
        labels = {name: writer.node(getattr(value, name)) for name in ("attrs", "index", "name")}
        return {TAG: "pandas.Series", **labels, "array": _write_array(writer, value)}
    if isinstance(value, pd.Index):
        return _write_index(writer, value)
    if isinstance(value, pd.arrays.NumpyExtensionArray) and not isinstance(value.dtype, pd.StringDtype):
        return {TAG: "pandas.NumpyExtensionArray", "array": writer.node(np.asarray(value))}
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return {TAG: "pandas.array", "array": _write_array(writer, value)}
    return _write_scalar(writer, value)


def read(reader: Reader, kind: str, node: Node) -> Any:
    match kind:
        case "DataFrame":
            return _read_frame(reader, node)
        case "Series":
            attrs = reader.typed(node["attrs"], dict)
            index = reader.typed(node["index"], pd.Index)
            name = reader.value(node["name"])
            array = _read_array(reader, node["array"])
            series = pd.Series(array, index, array.dtype, name, copy=False)
            series.attrs = attrs
            return series
        case "array":
            array = _read_array(reader, node["array"])
            return pd.array(array, array.dtype, copy=False)
        case "NumpyExtensionArray":
            return pd.arrays.NumpyExtensionArray(reader.typed(node["array"], np.ndarray))
        case "RangeIndex" | "MultiIndex" | "Index":
            return _read_index(reader, kind, node)
    return _read_scalar(reader, kind, node)


def _read_frame(reader: Reader, node: Node) -> Any:
    attrs = reader.typed(node["attrs"], dict)
    index = reader.typed(node["index"], pd.Index)
    columns = reader.typed(node["columns"], pd.Index)
    reader.charge(32 * ITEM_BYTES * len(node["arrays"]))
    positions = pd.RangeIndex(len(index))
    # As series with their types named, or pandas would guess the types of object columns anew.
    arrays = (_read_array(reader, array) for array in node["arrays"])
    series = dict(enumerate(pd.Series(array, positions, array.dtype, copy=False) for array in arrays))
    frame = pd.DataFrame(series, positions, copy=len(series) > _MAX_BLOCKS)
    frame.index, frame.columns = index, columns
    frame.attrs = attrs
    return frame


# Scalars


def _write_scalar(writer: Writer, value: Any) -> Node:
    if value is pd.NA or value is pd.NaT:
        return {TAG: "pandas.NA" if value is pd.NA else "pandas.NaT"}
    if isinstance(value, pd.Timestamp):
        zone = spell_zone(value.tz) if value.tz else None
        return {TAG: "pandas.Timestamp", "utc": str(value.asm8), "unit": value.unit, "zone": zone}
    if isinstance(value, pd.Timedelta):
        return {TAG: "pandas.Timedelta", "value": writer.node(value.asm8)}
    if isinstance(value, pd.Period):
        return {TAG: "pandas.Period", "ordinal": value.ordinal, "freq": value.freqstr}
    if isinstance(value, pd.Interval):
        return {
            TAG: "pandas.Interval",
            "ends": writer.node([value.left, value.right]),
            "closed": value.closed,
        }
    raise refusal(value, "Make a DataFrame or a Series of it.")


def _read_scalar(reader: Reader, kind: str, node: Node) -> Any:
    match kind:
        case "NA" | "NaT":
            return getattr(pd, kind)
        case "Timestamp" if node["unit"] in ("s", "ms", "us", "ns"):
            moment = pd.Timestamp(np.datetime64(expect(node["utc"], str), node["unit"]))
            return moment.tz_localize(UTC).tz_convert(parse_zone(node["zone"])) if node["zone"] else moment
        case "Timedelta":
            return pd.Timedelta(reader.typed(node["value"], np.timedelta64))
        case "Period":
            return pd.Period(ordinal=expect(node["ordinal"], int), freq=_frequency(node["freq"]))
        case "Interval":
            left, right = reader.typed(node["ends"], list)
            return pd.Interval(left, right, node["closed"])
    raise ValueError("it has a pandas value of an unknown kind")


def _frequency(text: str) -> str:
    if not _FREQUENCY.fullmatch(text):
        raise ValueError("it has an unknown frequency")
    return text


# Indexes


def _write_index(writer: Writer, index: Any) -> Node:
    names = writer.node(list(index.names))
    if isinstance(index, pd.RangeIndex):
        return {TAG: "pandas.RangeIndex", "names": names, "range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.MultiIndex):
        index = index.remove_unused_levels()  # the labels of rows that were filtered out stay behind
        levels = [writer.node(level) for level in index.levels]
        codes = [writer.node(np.asarray(each)) for each in index.codes]
        return {TAG: "pandas.MultiIndex", "names": names, "levels": levels, "codes": codes}
    freq = index.freqstr if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    if freq and not (_FREQUENCY.fullmatch(freq) and to_offset(freq) == index.freq):
        raise CannotCross(f"an index with the frequency {index.freq!r} cannot cross. Set its .freq to None")
    return {TAG: "pandas.Index", "names": names, "freq": freq, "array": _write_array(writer, index)}


def _read_index(reader: Reader, kind: str, node: Node) -> Any:
    names = reader.typed(node["names"], list)
    if kind == "RangeIndex":
        numbers = range(*node["range"])
        reader.charge(len(numbers))  # it takes no memory yet, but no frame that fits has more rows
        return pd.RangeIndex(numbers, name=names[0])
    if kind == "MultiIndex":
        levels = [reader.typed(level, pd.Index) for level in node["levels"]]
        codes = [reader.typed(each, np.ndarray) for each in node["codes"]]
        return pd.MultiIndex(levels, codes, names=names, verify_integrity=True)
    array = _read_array(reader, node["array"])
    index = pd.Index(array, array.dtype, copy=False, name=names[0], tupleize_cols=False)
    if node["freq"]:
        index.freq = _frequency(node["freq"])
    return index


# Arrays


def _write_column(writer: Writer, name: object, column: Any) -> Node:
    try:
        return _write_array(writer, column)
    except CannotCross as error:
        raise CannotCross(f"in the column {name!r}, {error}") from None


def _write_array(writer: Writer, holder: Any) -> Node:
    """Writes the values of a series, an index or an extension array."""
    dtype = holder.dtype
    array = getattr(holder, "array", holder)
    if isinstance(dtype, np.dtype):
        return {"of": "numpy", "values": writer.node(np.asarray(array))}
    if isinstance(dtype, pd.CategoricalDtype):
        parts = {"values": writer.node(array.codes), "categories": writer.node(dtype.categories)}
        return {"of": "categories", **parts, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.DatetimeTZDtype):
        instants = writer.node(array.asi8.view(f"M8[{dtype.unit}]"))
        return {"of": "zoned", "values": instants, "zone": spell_zone(dtype.tz)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"of": "periods", "values": writer.node(array.asi8), "freq": array.freqstr}
    if isinstance(dtype, pd.IntervalDtype):
        ends = [writer.node(array.left), writer.node(array.right)]
        return {"of": "intervals", "ends": ends, "closed": array.closed}
    if type(array) in _MASKED.values():
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))  # what is masked stays behind
        return {"of": "masked", "values": writer.node(values), "mask": writer.node(array.isna())}
    if isinstance(dtype, pd.StringDtype):
        is_arrow = dtype.storage != "python"
        values = array.__arrow_array__() if is_arrow else array.to_numpy(object, na_value=None).tolist()
        return {"of": "text", "is_na": dtype.na_value is pd.NA, "values": writer.node(values)}
    if isinstance(dtype, pd.ArrowDtype):
        return {"of": "arrow", "values": writer.node(array.__arrow_array__())}
    raise CannotCross(f"pandas' type {dtype} cannot cross. Convert it with .astype() or .to_numpy()")


def _read_array(reader: Reader, node: Node) -> Any:
    match node["of"]:
        case "text":
            return _read_text(reader, node)
        case "arrow":
            return pd.arrays.ArrowExtensionArray(reader.value(node["values"]))
        case "intervals":
            left, right = (reader.typed(end, pd.Index) for end in node["ends"])
            return pd.arrays.IntervalArray.from_arrays(left, right, node["closed"])
    values = reader.typed(node["values"], np.ndarray)
    if values.ndim != 1:
        raise ValueError("it has a column that is not flat")
    match node["of"]:
        case "numpy":
            return values
        case "categories":
            categories = reader.typed(node["categories"], pd.Index)
            return pd.Categorical.from_codes(values, dtype=pd.CategoricalDtype(categories, node["ordered"]))
        case "zoned" if values.dtype.kind == "M":
            dtype = pd.DatetimeTZDtype(np.datetime_data(values.dtype)[0], parse_zone(node["zone"]))
            return pd.array(values, values.dtype, copy=False).view(dtype)
        case "periods":
            return pd.arrays.PeriodArray(values, dtype=pd.PeriodDtype(_frequency(node["freq"])))
        case "masked":
            return _MASKED[values.dtype.kind](values, reader.typed(node["mask"], np.ndarray))
    raise ValueError("it has a column of an unknown kind")


def _read_text(reader: Reader, node: Node) -> Any:
    """Reads a column of text, also with no pyarrow, in which pandas keeps text wherever it can."""
    values = node["values"]
    is_arrow = isinstance(values, dict) and values[TAG] == "pyarrow.ChunkedArray"
    if is_arrow and values["type"] != ["large_string"]:
        raise ValueError("it has a column of text that holds something else")
    if is_arrow and find_spec("pyarrow"):
        return _text_type("pyarrow", node["is_na"]).__from_arrow__(reader.value(values))
    if is_arrow:
        texts = [text for chunk in values["chunks"] for text in _texts_in(reader, chunk)]
    elif not set(map(type, texts := reader.typed(values, list))) <= {str, type(None)}:
        raise ValueError("it has a column of text that holds something else")
    return pd.array(texts, _text_type("python", node["is_na"]))


def _text_type(storage: str, is_na: bool) -> Any:
    if is_na:
        return pd.StringDtype(storage)
    if pd.__version__.startswith("2.2."):  # the last that has no `str`
        return pd.StringDtype("pyarrow_numpy") if storage == "pyarrow" else object
    return pd.StringDtype(storage, na_value=np.nan)


def _texts_in(reader: Reader, chunk: Node) -> list[str | None]:
    """Reads what `of_pyarrow` wrote of an array of large strings."""
    if not (length := expect(chunk["length"], int)):
        return []
    reader.charge(2 * ITEM_BYTES * abs(length))
    validity = reader.take((length + 7) // 8) if chunk["has_nulls"] else b"\xff" * ((length + 7) // 8)
    offsets = np.frombuffer(reader.take(8 * (length + 1)), "i8")
    data = reader.take(chunk["size"])
    if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("it has texts that overlap")
    present = np.unpackbits(np.frombuffer(validity, "u1"), count=length, bitorder="little").tolist()
    spans = zip(present, pairwise(offsets.tolist()), strict=True)
    return [data[start:end].decode() if is_there else None for is_there, (start, end) in spans]
