"""Fuzzes what the host does with a guest's bytes: python tests/fuzz/frame_reader.py -max_total_time=120"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["sandbox"]):
    from sandbox import Limits
    from sandbox.guest.frames import FrameError, FrameReader
    from sandbox.host import observation
    from sandbox.text import printable

KEYS = [
    "status",
    "state",
    "stdout",
    "value",
    "error",
    "exit_code",
    "files",
    "file_count",
    "cause",
    "between",
    "hint",
]
WORDS = ["ok", "kept", "lost", "timeout", "crashed", "cause", "state", "ending", "..", "[sandcell]"]


def value(source, depth=0):
    kind = source.ConsumeIntInRange(0, 6 if depth < 3 else 3)
    if kind < 4:
        makers = [lambda: source.ConsumeInt(9), lambda: source.PickValueInList(WORDS), source.ConsumeFloat]
        return makers[kind]() if kind < 3 else source.ConsumeUnicode(20) * source.ConsumeIntInRange(1, 30)
    if kind == 4:
        return {source.PickValueInList(WORDS): value(source, depth + 1) for _ in range(2)}
    return [value(source, depth + 1) for _ in range(3)]


def read(stream):
    reader = FrameReader()
    reader.feed(stream)
    try:
        for message in iter(reader.pop, None):
            text = observation.from_reply(message, Limits(output_chars=200), 1, 0).observation
            assert 0 < len(text) <= 200 and printable(text) == text
    except FrameError:
        pass


def one_input(data):
    source = atheris.FuzzedDataProvider(data)
    # Raw bytes rarely make a frame, so each input is also used as a header, and to build a valid one.
    built = json.dumps(
        {"op": "reply", **{key: value(source) for key in KEYS if source.ConsumeBool()}}
    ).encode()
    read(data)
    for header in (data, built):
        read(len(header).to_bytes(4) + bytes(4) + header)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
