"""Fuzzes what the host does with a guest's bytes: python tests/fuzz/frame_reader.py -max_total_time=120"""

import json
import sys
from typing import Literal, get_args, get_origin

import atheris

with atheris.instrument_imports(include=["sandbox"]):
    from sandbox import Limits
    from sandbox.host import observation
    from sandbox.text import printable
    from sandbox.wire.frames import FrameError, FrameReader
    from sandbox.wire.messages import CallEnded
    from sandbox.wire.records import Record

WORDS = ["..", "/", "[sandcell]", "{timeout}"]


def value(source, declared):
    """Nearly always of the declared type, so that most frames get past the check."""
    if source.ConsumeIntInRange(0, 200) == 200:
        return source.PickValueInList([None, 1.5, [], {}, {"op": "Done"}])
    origin, parts = get_origin(declared), get_args(declared)
    if origin is Literal:
        return source.PickValueInList(list(parts))
    if len(parts) == 1:
        return [value(source, parts[0]) for _ in range(source.ConsumeIntInRange(0, 12))]
    if parts:
        return value(source, source.PickValueInList(list(parts)))
    if issubclass(declared, Record):
        names = [name for name in declared._fields if name in declared._required or source.ConsumeBool()]
        fields = {name: value(source, declared._fields[name]) for name in names if name != "payload"}
        return {"op": declared.__name__, **fields}
    if declared is str:
        text = source.PickValueInList(WORDS) if source.ConsumeBool() else source.ConsumeUnicode(20)
        return text * source.ConsumeIntInRange(1, 30)
    return source.ConsumeInt(9) if declared is int else source.ConsumeBool() if declared is bool else None


def read(stream):
    reader = FrameReader()
    reader.feed(stream)
    try:
        for message in iter(reader.pop, None):
            if isinstance(message, CallEnded):
                text = observation.result_of(message, Limits(output_chars=200), 1, 0).observation
                assert 0 < len(text) <= 200 and printable(text) == text
    except FrameError:
        pass


def one_input(data):
    # Raw bytes rarely make a frame, so each input is also used as a header, and to build a valid one.
    built = json.dumps(value(atheris.FuzzedDataProvider(data), CallEnded)).encode()
    read(data)
    for header in (data, built):
        read(len(header).to_bytes(4) + bytes(4) + header)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
