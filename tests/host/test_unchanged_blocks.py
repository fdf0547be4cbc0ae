"""A save sends only the blocks that have changed since the last, and misses no change."""

import pytest
from sessions_sample import Memory

from sandbox import Sandbox
from sandbox.host import saved

SETUP = """import hashlib, numpy as np
grid = np.random.default_rng(0).random(1_600_000); zeros = np.zeros(1_100_000); raw = b'ab' * 600_000
def digest(): return hashlib.sha256(grid.tobytes() + zeros.tobytes() + raw).hexdigest()"""
# Each with the most large blocks that it may cost.
CHANGES = {
    "n = 1": 0,
    "grid.view('u1')[5_000_001] ^= 1": 1,
    "grid.view('u1')[-1] ^= 128": 1,
    "zeros[700_000] = -0.0": 1,
    "grid[[0, 2]] = grid[[2, 0]]": 1,
    "grid[:524_288] = grid[524_288:1_048_576]": 0,
    "grid = grid.copy()": 0,
    "raw += bytes(1)": 1,
}


@pytest.fixture
def sent(monkeypatch):
    """The size of each large block that reaches the host."""
    sizes, name_of = [], saved.name_of
    monkeypatch.setattr(
        saved, "name_of", lambda data: sizes.extend([len(data)][: len(data) >> 16]) or name_of(data)
    )
    return sizes


def test_only_what_has_changed_is_sent_and_every_state_is_exact(any_box, sent):
    store, states = Memory(), []
    assert any_box.python(SETUP).ok
    any_box.save_to(store)
    assert sum(sent) > 21_000_000
    for change, blocks in CHANGES.items():
        digest = any_box.python(f"{change}\ndigest()").value
        sent.clear()
        states.append((digest, any_box.save_to(store)))
        assert len(sent) == blocks, change
    for digest, state in states:
        content = b"".join(store[name] for stream in state.streams[2:] for name in stream.blocks)
        assert repr(saved.name_of(content)) == digest


def test_a_fork_or_a_file_in_between_costs_the_store_nothing(any_backend, sent, tmp_path):
    with Sandbox(any_backend) as box:
        box.python("data = bytes(range(256)) * 8000")
        box.save_to(store := Memory())
        box.fork().close()
        box.save(tmp_path / "saved")
        sent.clear()
        box.save_to(store)
    assert sent == []


def test_a_block_that_the_store_has_lost_is_sent_again(any_backend):
    with Sandbox(any_backend) as box:
        box.python("data = bytes(range(256)) * 40_000")
        state = box.save_to(store := Memory())
        del store[state.streams[2].blocks[0]]
        for place in store, Memory():
            box.restore(box.save_to(place), place)
            assert box.python("data == bytes(range(256)) * 40_000").value == "True"
