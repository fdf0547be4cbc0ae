import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import CASES

from sandbox import SandboxBusy, SandboxError, Store


def save(stored, box, state):
    with stored.writing():
        return stored.commit(box.save_to(stored), state, [state])


def restore(stored, box, state):
    with stored.reading(state) as index:
        return box.restore(index, stored)


def size():
    return sum(path.stat().st_size for path in Path("store").rglob("*") if path.is_file())


def test_unchanged_data_is_kept_once_and_for_the_owner_alone(any_box):
    store = Store("store")
    any_box.python("import os; data = os.urandom(9 << 20); open('f', 'wb').write(os.urandom(5 << 20)); n = 1")
    save(store.conversation("a"), any_box, "1")
    before = size()
    any_box.python("n = 2")
    save(store.conversation("a"), any_box, "2")
    save(store.conversation("../b\0"), any_box, "../1")
    assert before > 14 << 20 and size() < before * 1.01
    assert os.listdir() == ["store"]
    assert not [path for path in (Path("store"), *Path("store").rglob("*")) if path.stat().st_mode & 0o077]
    store.delete("a")
    assert size() > 14 << 20
    store.delete("../b\0")
    assert size() < 100


def test_a_deleted_conversation_leaves_no_file_and_its_lock_holds_to_the_end():
    store = Store("store")
    store.delete("never was")
    before = set(Path("store").rglob("*")) | {Path("store/size")}
    held, unheld = store.conversation("a"), store.conversation("b")
    for stored in held, unheld:
        with stored.locked():
            stored.write_record(b"")
    unheld.delete()
    with held.locked():
        held.delete()
        store.conversation("a").delete()
        assert store.conversation("a").is_in_use()
    assert set(Path("store").rglob("*")) == before


def test_a_lock_whose_file_comes_and_goes_has_one_holder_at_a_time():
    store = Store("store")

    def take_turns(_):
        stored, turns = store.conversation("a"), 0
        for _ in range(500):
            with contextlib.suppress(SandboxError), stored.locked():
                os.mkdir("inside")  # fails if another is there
                os.rmdir("inside")
                turns += 1
        return turns

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(take_turns, range(4))) > 4


def test_a_full_store_drops_old_states_and_never_a_conversations_latest(any_box):
    store = Store("store", max_mb=3.5)

    def fill(thread, state):
        any_box.write_file("f", os.urandom(1 << 20))
        save(store.conversation(thread), any_box, state)

    fill("idle", "only")
    for state in "123":
        fill("busy", state)
        assert size() < 3.5 * 2**20
    assert [bool(store.conversation("busy").find(state)) for state in "123"] == [False, True, True]
    fill("third", "only")
    with pytest.raises(SandboxError, match="is full"):
        fill("fourth", "only")
    for thread in "idle", "busy", "third":
        stored = store.conversation(thread)
        assert restore(stored, any_box, stored.head()) == {}


def test_a_full_temporary_store_drops_the_oldest_conversation(any_box):
    store = Store.temporary()
    store.max_mb = 2.5
    for thread in "abc":
        any_box.write_file("f", os.urandom(1 << 20))
        save(store.conversation(thread), any_box, "only")
    assert [bool(store.conversation(thread).head()) for thread in "abc"] == [False, True, True]


def test_what_a_save_has_written_so_far_is_not_collected(any_box):
    store = Store("store")
    stored = store.conversation("a")
    put = stored.put

    def then_another_worker_collects(name, data):
        put(name, data)
        store.conversation("b").write_record(b"")
        store.delete("b")

    stored.put = then_another_worker_collects
    any_box.python("x = 1; open('f', 'w').write('text')")
    assert stored.is_whole(save(stored, any_box, "1"))


def test_a_damaged_block_is_an_error_and_spoils_no_later_state(any_box):
    stored = Store("store").conversation("a")
    any_box.write_file("f", "the text")
    first = save(stored, any_box, "1")
    next(path for path in Path("store/blocks").iterdir() if path.read_bytes() == b"the text").write_text(
        "rot"
    )
    with pytest.raises(SandboxError, match="damaged"):
        restore(stored, any_box, first)
    any_box.write_file("f", "the text")
    restore(stored, any_box, save(stored, any_box, "2"))
    assert any_box.read_file("f") == b"the text"


@pytest.mark.parametrize(("name", "said"), [("sandcell-store", "newer"), ("blocks", "other things")])
def test_a_folder_that_is_not_ours_to_change_is_left_alone(name, said):
    Path("store").mkdir()
    Path("store", name).write_text("3")
    with pytest.raises(SandboxError, match=said):
        Store("store")
    assert os.listdir("store") == [name]


def test_a_store_of_format_1_opens(any_box):
    shutil.unpack_archive(CASES / "chats-1.tar.gz", "store", filter="data")
    stored = Store("store").conversation("kept")
    assert restore(stored, any_box, stored.head()) == {}
    assert any_box.python("print(prices, open('note.txt').read())").stdout == "[12, 30] kept\n"
    assert Path("store/sandcell-store").read_text() == "2"  # which keeps an older Sandcell out


def test_asking_whether_a_conversation_is_in_use_never_keeps_a_worker_out():
    store, refusals = Store("store"), []
    asked = store.conversation("a")

    def work():
        for _ in range(300):
            try:
                with store.conversation("a").locked():
                    pass
            except SandboxBusy as error:
                refusals.append(error)

    with ThreadPoolExecutor() as threads:
        working = threads.submit(work)
        while not working.done():
            asked.is_in_use()
    assert working.result() is None and not refusals


def test_what_no_state_needs_is_collected_long_before_the_store_is_full(any_box, monkeypatch):
    monkeypatch.setattr("sandbox.state.blocks._WORTH_COLLECTING", 1 << 20)
    stored = Store("store").conversation("a")
    for _ in range(20):
        any_box.write_file("f", os.urandom(1 << 20))
        with stored.writing():
            stored.commit(any_box.save_to(stored), "same", [])
    assert size() < 10 << 20


def test_the_agent_has_the_same_store():
    import sandbox.agent

    assert sandbox.agent.Store is Store
