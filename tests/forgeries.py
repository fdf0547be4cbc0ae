"""Messages with every field of its declared type, and any value that the type allows."""

from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Literal, Union, get_args, get_origin

from hypothesis import strategies as st

from sandbox.wire.records import Record


def any_record(kind):
    fields = {name: _any(declared) for name, declared in kind._fields.items() if name != "payload"}
    required = {name: fields.pop(name) for name in sorted(kind._required)}
    return st.fixed_dictionaries(required, optional=fields).map(lambda given: kind(**given))


def _any(declared):
    origin, parts = get_origin(declared), get_args(declared)
    if origin is Literal:
        return st.sampled_from(parts)
    if origin in (Union, UnionType):
        return st.one_of(*map(_any, parts))
    if origin is Sequence:
        return st.lists(_any(parts[0]), max_size=3)
    if origin is Mapping:
        return st.dictionaries(st.text(), _any(parts[1]), max_size=3)
    if declared is str:
        return st.text() | st.sampled_from(["..", "/a", "a/../b", "\x1b[2J", "[sandcell]" * 50])
    if declared is float:
        return st.floats(allow_nan=False)
    return any_record(declared) if issubclass(declared, Record) else st.from_type(declared)
