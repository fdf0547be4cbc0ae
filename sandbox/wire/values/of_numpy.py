"""numpy's scalars and arrays."""

import math
import re
from typing import Any

import numpy as np

from .stream import TAG, CannotCross, Node, Reader, Writer, count, expect, refusal

# Types whose bytes hold no pointer, and mean the same on every machine. A long double's do not.
_FLAT = re.compile(
    r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[SUV][1-9]\d{0,8}|[Mm]8(\[([1-9]\d{0,5})?([YMWDhms]|[munpfa]s)\])?)"
)
_LAST_CODE_POINT = 0x10FFFF


def write(writer: Writer, value: Any) -> Node:
    if isinstance(value, np.generic):
        return _write_scalar(writer, value)
    if value is np.ma.masked:
        return {TAG: "numpy.masked"}
    if isinstance(value, np.ma.MaskedArray):
        mask, data = np.ma.getmaskarray(value), value.filled()  # what is masked stays behind
        fill = writer.node(value.fill_value)
        return {TAG: "numpy.MaskedArray", "fill": fill, "mask": writer.node(mask), "data": writer.node(data)}
    if type(value) not in (np.ndarray, np.memmap, np.recarray, np.matrix):
        raise refusal(value, "Use numpy.asarray(), if that loses nothing.")
    kind = "ndarray" if isinstance(value, np.memmap) else type(value).__name__
    return {TAG: f"numpy.{kind}", "shape": list(value.shape), **_write_items(writer, np.asarray(value))}


def _write_scalar(writer: Writer, value: Any) -> Node:
    if value.dtype.kind in "SU":
        return {TAG: "numpy.text", "value": writer.node(value[:] if value.dtype.kind == "S" else str(value))}
    if value.dtype.kind == "V":
        return {TAG: "numpy.void", "array": writer.node(np.asarray(value))}
    item = int(value.view("i8")) if value.dtype.kind in "Mm" else value.item()
    return {TAG: "numpy.scalar", "dtype": _flat_name(value.dtype), "value": writer.node(item)}


def _write_items(writer: Writer, array: Any) -> Node:
    writer.require_room(array.nbytes)
    if array.dtype.names is not None:  # field by field, since one may hold objects, and padding anything
        return {"fields": [[name, writer.node(array[name])] for name in array.dtype.names]}
    if array.dtype.kind == "O":
        return {"objects": writer.node(array.ravel().tolist())}
    if array.dtype.kind == "T":
        missing = [array.dtype.na_object] if hasattr(array.dtype, "na_object") else []
        return {"missing": writer.node(missing), "objects": writer.node(array.ravel().tolist())}
    name = _flat_name(array.dtype)
    writer.add(np.ascontiguousarray(array).reshape(-1).view("u1"))
    return {"dtype": name}


def _flat_name(dtype: Any) -> str:
    if not _FLAT.fullmatch(dtype.str) or (dtype.kind == "V" and dtype.type is not np.void):
        raise CannotCross(f"numpy's {dtype} cannot cross. Convert it with .astype()")
    return str(dtype.str)


def read(reader: Reader, kind: str, node: Node) -> Any:
    match kind:
        case "scalar":
            dtype = _flat_type(node["dtype"])
            item = reader.value(node["value"])
            if dtype.kind in "SUV" or not isinstance(item, int | float | complex):
                raise ValueError("it has a numpy scalar that is no number")
            return np.int64(expect(item, int)).view(dtype) if dtype.kind in "Mm" else dtype.type(item)
        case "text":
            text = reader.value(node["value"])
            return np.bytes_(text) if isinstance(text, bytes) else np.str_(expect(text, str))
        case "void":
            return reader.typed(node["array"], np.ndarray)[()]
        case "masked":
            return np.ma.masked
        case "MaskedArray":
            fill = reader.value(node["fill"])
            mask = reader.typed(node["mask"], np.ndarray)
            data = reader.typed(node["data"], np.ndarray)
            return np.ma.MaskedArray(data, mask, fill_value=fill)
        case "ndarray":
            return _read_array(reader, node)
        case "recarray" | "matrix":
            return _read_array(reader, node).view(getattr(np, kind))
    raise ValueError("it has a numpy value of an unknown kind")


def _read_array(reader: Reader, node: Node) -> Any:
    shape = tuple(map(count, node["shape"][:65]))
    if not math.prod(shape) or "fields" in node:  # with no bytes, it could still have any number of rows
        reader.charge(8 * math.prod(filter(None, shape)))
    if "fields" in node:
        fields = {expect(name, str): reader.typed(field, np.ndarray) for name, field in node["fields"]}
        if any(field.shape[: len(shape)] != shape for field in fields.values()):
            raise ValueError("it has a field that does not fit its array")
        array = np.empty(
            shape, [(name, each.dtype, each.shape[len(shape) :]) for name, each in fields.items()]
        )
        for name, field in fields.items():
            array[name] = field
        return array
    if "objects" in node:
        missing = reader.typed(node["missing"], list) if "missing" in node else None
        items = reader.typed(node["objects"], list)
        array = np.fromiter(items, object, len(items)).reshape(shape)
        return array if missing is None else array.astype(_string_type(missing))
    dtype = _flat_type(node["dtype"])
    reader.claim(math.prod(shape) * dtype.itemsize)
    array = np.empty(shape, dtype)
    reader.fill(array.reshape(-1).view("u1"))
    if not reader.is_trusted and dtype.kind in "bU":
        codes, most = ("u1", 1) if dtype.kind == "b" else (f"{dtype.str[0]}u4", _LAST_CODE_POINT)
        if array.reshape(-1).view(codes).max(initial=0) > most:
            raise ValueError(f"it has bytes that are no {dtype.name}")
    return array


def _flat_type(name: str) -> Any:
    if not _FLAT.fullmatch(name):
        raise ValueError("it has an array of an unknown type")
    return np.dtype(name)


def _string_type(missing: list[Any]) -> Any:
    if not hasattr(np.dtypes, "StringDType"):
        raise CannotCross("an array of StringDType needs numpy 2")
    return np.dtypes.StringDType(na_object=missing[0]) if missing else np.dtypes.StringDType()
