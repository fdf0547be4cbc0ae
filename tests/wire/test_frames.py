import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.guest.frames import MAX_FRAME, FrameError, FrameReader, encode

seeded = settings(derandomize=True, deadline=None, database=None)


def framed(header):
    return len(header).to_bytes(4) + bytes(4) + header


@seeded
@given(st.lists(st.tuples(st.text(), st.binary()), max_size=5), st.integers(1, 40))
def test_frames_come_back_whole_however_the_stream_is_cut(items, step):
    stream = b"".join(encode({"op": text}, payload) for text, payload in items)
    reader, found = FrameReader(), []
    for start in range(0, len(stream), step):
        reader.feed(stream[start : start + step])
        found += [(message["op"], message["payload"]) for message in iter(reader.pop, None)]
    assert found == items


@seeded
@given(st.binary() | st.text('{}[]":,op1e-\\u').map(str.encode))
def test_any_header_is_a_message_or_a_frame_error(header):
    reader = FrameReader()
    reader.feed(framed(header))
    with contextlib.suppress(FrameError):
        assert isinstance(reader.pop()["op"], str)


@pytest.mark.parametrize(
    "data",
    [
        (MAX_FRAME + 1).to_bytes(4) + bytes(4),
        framed(b"[" * 200_000),
        framed(b"9" * 9000),
        framed(b'{"op": 1}'),
    ],
    ids=["huge", "deep", "long_number", "no_operation"],
)
def test_a_hostile_frame_is_refused(data):
    reader = FrameReader()
    reader.feed(data)
    with pytest.raises(FrameError):
        reader.pop()
