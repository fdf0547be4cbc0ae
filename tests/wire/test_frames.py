import json

import pytest
from forgeries import any_record
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.wire import messages
from sandbox.wire.frames import MAX_FRAME, FrameError, FrameReader, encode
from sandbox.wire.messages import FileData, Message, RunPython

seeded = settings(derandomize=True, deadline=None, database=None)
KINDS = [kind for kind in vars(messages).values() if isinstance(kind, type) and issubclass(kind, Message)]


def framed(header):
    return len(header).to_bytes(4) + bytes(4) + header


def read(data):
    reader = FrameReader()
    reader.feed(data)
    return reader.pop()


@seeded
@given(st.lists(st.tuples(st.one_of(*map(any_record, KINDS)), st.binary()), max_size=5), st.integers(1, 40))
def test_frames_come_back_whole_however_the_stream_is_cut(items, step):
    for message, payload in items:
        message.payload = payload
    stream = b"".join(encode(message) for message, _ in items)
    reader, found = FrameReader(), []
    for start in range(0, len(stream), step):
        reader.feed(stream[start : start + step])
        found += iter(reader.pop, None)
    assert found == [message for message, _ in items]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@seeded
@given(JSON)
def test_a_field_is_taken_exactly_when_it_has_its_type(value):
    data = framed(json.dumps({"op": "RunPython", "code": value, "timeout": 1}).encode())
    if isinstance(value, str):
        assert read(data) == RunPython(code=value, timeout=1)
    else:
        with pytest.raises(FrameError, match="wrong type"):
            read(data)


@seeded
@given(st.binary() | st.text('{}[]":,op1e-\\u').map(str.encode))
def test_a_header_that_names_no_message_is_a_frame_error(header):
    with pytest.raises(FrameError):
        read(framed(header))


HOSTILE = {
    "huge": (MAX_FRAME + 1).to_bytes(4) + bytes(4),
    "deep": framed(b"[" * 200_000),
    "long_number": framed(b"9" * 9000),
    "no_operation": framed(b'{"op": 1}'),
    "unknown_operation": framed(b'{"op": "Launch"}'),
    "a_part_of_a_message": framed(b'{"op": "Clip"}'),
    "missing_field": framed(b'{"op": "FileData"}'),
    "unknown_field": framed(b'{"op": "Done", "__class__": 1}'),
    "true_for_a_number": framed(b'{"op": "FileData", "whole_size": true}'),
    "unknown_word": framed(b'{"op": "Finished", "status": "timeout"}'),
    "another_record": framed(b'{"op": "CallEnded", "stop": {"op": "Clip"}}'),
    "wrong_item": framed(b'{"op": "CallEnded", "files": ["a", 1]}'),
    "payload_as_text": framed(b'{"op": "Done", "payload": "a"}'),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_frame_is_refused(name):
    with pytest.raises(FrameError):
        read(HOSTILE[name])


def test_a_message_that_is_too_large_is_not_sent():
    with pytest.raises(FrameError, match="64 MB"):
        encode(FileData(whole_size=0, payload=bytes(MAX_FRAME)))
