"""Arrow's arrays and tables, as their bare buffers.

Arrow's own stream format is not used: its reader inflates compressed buffers, and wakes extension types.
Here a type is built only from the names below, and an array is validated before anything looks into it.
"""

import re
from typing import Any

import pyarrow as pa

from .scalars import ZONE_KEY
from .stream import ITEM_BYTES, TAG, CannotCross, Node, Reader, Writer, count, expect, refusal

_SIMPLE = """null bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 halffloat float double date32[day]
    date64[ms] time32[s] time32[ms] time64[us] time64[ns] duration[s] duration[ms] duration[us] duration[ns]
    string large_string string_view binary large_binary binary_view month_day_nano_interval"""
_TYPES = {name: pa.type_for_alias(name) for name in _SIMPLE.split()}
_DECIMALS = ("decimal32", "decimal64", "decimal128", "decimal256")
# Many views can point at the same bytes, and a slice keeps the bytes of all the rest. So they go as copies.
_IN_PLACE_OF_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
_OFFSET_BYTES = {"string": 4, "binary": 4, "list": 4, "map": 4}
_OFFSET_BYTES |= {"large_string": 8, "large_binary": 8, "large_list": 8}
_OFFSET = re.compile(r"[+-]\d\d:?\d\d")
_EXTENSION = b"ARROW:extension:"  # in a field's metadata, it becomes an extension type in the next library
_DEEPEST_TYPE = 32


def write(writer: Writer, value: Any) -> Node:
    if isinstance(value, pa.Table | pa.RecordBatch):
        return {
            TAG: "pyarrow.Table" if isinstance(value, pa.Table) else "pyarrow.RecordBatch",
            "fields": [_spell_field(field) for field in value.schema],
            "metadata": _spell_metadata(value.schema.metadata),
            "rows": value.num_rows,
            "columns": [_write_chunks(writer, column) for column in value.columns],
        }
    if isinstance(value, pa.Scalar):
        return write(writer, pa.repeat(value, 1)) | {TAG: "pyarrow.Scalar"}
    if isinstance(value, pa.Array | pa.ChunkedArray):
        tag = "pyarrow.Array" if isinstance(value, pa.Array) else "pyarrow.ChunkedArray"
        return {TAG: tag, "type": _spell_type(value.type), "chunks": _write_chunks(writer, value)}
    raise refusal(value, "Make a pyarrow.Table of it.")


def read(reader: Reader, kind: str, node: Node) -> Any:
    if kind in ("Table", "RecordBatch"):
        schema = pa.schema([_field(field, 0) for field in node["fields"]], _metadata(node["metadata"]))
        if not len(schema):  # no column holds its number of rows
            reader.charge(8 * count(node["rows"]))
            rows = getattr(pa, kind).from_arrays([pa.nulls(node["rows"])], ["rows"], metadata=schema.metadata)
            return rows.select([])
        pairs = zip(schema, node["columns"], strict=True)
        columns = [_read_chunks(reader, field.type, chunks) for field, chunks in pairs]
        if kind == "RecordBatch":
            columns = [column.chunk(0) for column in columns]
        table = getattr(pa, kind).from_arrays(columns, schema=schema)
        table.validate()
        return table
    column = _read_chunks(reader, _type(node["type"], 0), node["chunks"])
    return column if kind == "ChunkedArray" else column.chunk(0) if kind == "Array" else column[0]


# Types


def _name_of(kind: Any) -> str:
    return re.split(r"[<(\[]", str(kind), maxsplit=1)[0]


def _spell_type(kind: Any) -> list[Any]:
    match name := _name_of(kind):
        case _ if str(kind) in _TYPES:
            return [str(kind)]
        case _ if name in _DECIMALS:
            return [name, kind.precision, kind.scale]
        case "timestamp":
            return [name, kind.unit, kind.tz]
        case "fixed_size_binary":
            return [name, kind.byte_width]
        case "list" | "large_list":
            return [name, _spell_field(kind.value_field)]
        case "fixed_size_list":
            return [name, _spell_field(kind.value_field), kind.list_size]
        case "struct":
            return [name, [_spell_field(field) for field in kind]]
        case "map":
            return [name, _spell_field(kind.key_field), _spell_field(kind.item_field), kind.keys_sorted]
        case "dictionary":
            return [name, _spell_type(kind.index_type), _spell_type(kind.value_type), kind.ordered]
    raise CannotCross(f"Arrow's type {kind} cannot cross. Cast it to a plain type, such as its storage's")


def _type(spelled: Any, depth: int) -> Any:
    if depth > _DEEPEST_TYPE:
        raise CannotCross(f"an Arrow type that is nested more than {_DEEPEST_TYPE} deep cannot cross")
    match spelled:
        case [str(name)] if name in _TYPES:
            return _TYPES[name]
        case [name, int(precision), int(scale)] if name in _DECIMALS and abs(scale) <= 76:
            return getattr(pa, name)(precision, scale)
        case ["timestamp", unit, zone] if zone is None or ZONE_KEY.fullmatch(zone) or _OFFSET.fullmatch(zone):
            return pa.timestamp(unit, zone)
        case ["fixed_size_binary", width]:
            return pa.binary(count(width))
        case ["list", field]:
            return pa.list_(_field(field, depth))
        case ["large_list", field]:
            return pa.large_list(_field(field, depth))
        case ["fixed_size_list", field, size]:
            return pa.list_(_field(field, depth), count(size))
        case ["struct", fields]:
            return pa.struct([_field(field, depth) for field in fields])
        case ["map", key, item, bool(is_sorted)]:
            return pa.map_(_field(key, depth), _field(item, depth), is_sorted)
        case ["dictionary", index, value, bool(ordered)]:
            return pa.dictionary(_type(index, depth + 1), _type(value, depth + 1), ordered)
    raise ValueError("it has an unknown Arrow type")


def _spell_field(field: Any) -> list[Any]:
    return [field.name, _spell_type(field.type), field.nullable, _spell_metadata(field.metadata)]


def _field(spelled: list[Any], depth: int) -> Any:
    name, kind, nullable, metadata = spelled
    return pa.field(expect(name, str), _type(kind, depth + 1), nullable, _metadata(metadata))


def _spell_metadata(metadata: dict[bytes, bytes] | None) -> dict[str, str]:
    return {key.decode("latin-1"): value.decode("latin-1") for key, value in (metadata or {}).items()}


def _metadata(spelled: dict[str, str]) -> dict[bytes, bytes] | None:
    metadata = {key.encode("latin-1"): value.encode("latin-1") for key, value in spelled.items()}
    if any(key.startswith(_EXTENSION) for key in metadata):
        raise CannotCross("Arrow's extension types cannot cross. Cast them to their storage's type")
    return metadata or None


# Arrays


def _own_sizes(kind: Any, length: int) -> list[int]:
    """Returns the size of the buffer of offsets or of values, if the type has one."""
    if width := _OFFSET_BYTES.get(_name_of(kind)):
        return [width * (length + 1)]
    return [] if pa.types.is_nested(kind) or pa.types.is_fixed_size_list(kind) else [_bytes(kind, length)]


def _bytes(kind: Any, length: int) -> int:
    return int(kind.bit_width * length + 7) // 8


def _is_text(kind: Any) -> bool:
    return _name_of(kind) in ("string", "binary", "large_string", "large_binary")


def _write_chunks(writer: Writer, column: Any) -> list[Node]:
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return [_write_array(writer, chunk) for chunk in chunks]


def _write_array(writer: Writer, array: Any) -> Node:
    kind = array.type
    if pa.types.is_dictionary(kind):
        parts = array.indices, array.dictionary
        return {"length": len(array), "children": [_write_array(writer, part) for part in parts]}
    if not len(array) or pa.types.is_null(kind):
        return {"length": len(array)}
    if copied := _IN_PLACE_OF_VIEWS.get(str(kind)):
        return _write_array(writer, _cast_view(array, copied))
    if "_view" not in str(kind):  # `nbytes` knows no views
        writer.require_room(array.nbytes)
    array = _compact(array)
    node: Node = {"length": len(array), "has_nulls": array.null_count > 0}
    validity, *buffers = array.buffers()
    if array.null_count:
        writer.add(validity[: _bytes(pa.bool_(), len(array))])
    for size in _own_sizes(kind, len(array)):
        writer.add(buffers[0][:size])
    if _is_text(kind):
        node["size"] = writer.add(buffers[1] or b"")
    elif pa.types.is_struct(kind):
        node["children"] = [_write_array(writer, array.field(each)) for each in range(kind.num_fields)]
    elif kind.num_fields:
        node["children"] = [_write_array(writer, array.values)]
    return node


def _cast_view(array: Any, kind: Any) -> Any:
    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:
        raise CannotCross("Arrow's string and binary views need pyarrow 18 or later") from None


def _compact(array: Any) -> Any:
    """Returns an equal array whose buffers hold nothing else: no rest of a slice, no value behind a null."""
    if array.null_count and "_view" not in str(array.type):  # `take` knows no views
        import pyarrow.compute as pc

        array = array.take(pc.indices_nonzero(pa.repeat(True, len(array))))
    if array.offset or array.type.num_fields:
        return pa.concat_arrays([array])
    # Other buffers are cut to the array's length as they are written, but not that of the texts.
    is_whole = not _is_text(array.type) or _text_span(array) == (0, len(array.buffers()[2] or b""))
    return array if is_whole else pa.concat_arrays([array])


def _text_span(array: Any) -> tuple[int, int]:
    width = _OFFSET_BYTES[str(array.type)]
    offsets = (
        memoryview(array.buffers()[1][: width * (len(array) + 1)]).cast("B").cast("q" if width == 8 else "i")
    )
    return offsets[0], offsets[-1]


def _read_chunks(reader: Reader, kind: Any, chunks: list[Node]) -> Any:
    reader.charge(8 * ITEM_BYTES)
    return pa.chunked_array([_read_array(reader, kind, chunk) for chunk in chunks], kind)


def _read_array(reader: Reader, kind: Any, node: Node) -> Any:
    length = count(node["length"])
    reader.charge(8 * ITEM_BYTES)
    if pa.types.is_dictionary(kind):
        indices = _read_array(reader, kind.index_type, node["children"][0])
        values = _read_array(reader, kind.value_type, node["children"][1])
        return pa.DictionaryArray.from_arrays(indices, values, ordered=kind.ordered, safe=True)
    if not length:
        return pa.array([], kind)
    if copied := _IN_PLACE_OF_VIEWS.get(str(kind)):
        return _cast_view(_read_array(reader, copied, node), kind)
    sizes = [] if pa.types.is_null(kind) else _own_sizes(kind, length)
    if not sum(sizes):  # with no bytes, it could still have any number of rows
        reader.charge(8 * length)
    if pa.types.is_null(kind):
        return pa.nulls(length)
    validity = _read_buffer(reader, _bytes(pa.bool_(), length)) if node["has_nulls"] else None
    buffers = [_read_buffer(reader, size) for size in sizes + ([node["size"]] if _is_text(kind) else [])]
    types = [kind.field(each).type for each in range(kind.num_fields)]
    children = [_read_array(reader, *pair) for pair in zip(types, node.get("children", []), strict=True)]
    if pa.types.is_map(kind):
        _require_keys(children[0])
    array = pa.Array.from_buffers(kind, length, [validity, *buffers], -1 if validity else 0, 0, children)
    array.validate(full=not reader.is_trusted)
    return array


def _require_keys(entries: Any) -> None:
    """Refuses a map with a null key, for which Arrow would end the process before any validation."""
    keys = entries.field(0)
    if len(entries) and (entries.buffers()[0] or keys.buffers()[0] or keys.null_count):
        raise ValueError("it has a map with a null key")


def _read_buffer(reader: Reader, size: int) -> Any:
    buffer = pa.allocate_buffer(reader.claim(size))
    reader.fill(buffer)
    return buffer
