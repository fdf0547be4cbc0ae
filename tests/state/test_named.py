"""`Sandbox(name=, store=)`, and through it each row of the life cycle's table of failures."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from disks import SmallDisk, damage_block, damage_heads
from support import CASES, eventually, kill_supervisor, killer_of

from sandbox import Limits, Sandbox, SandboxBusy, SandboxError, StateDamaged, Store, StoreFull, backends
from sandbox.state import schedule


@pytest.fixture
def alice(any_backend):
    opened = []

    def alice(backend=any_backend, store="store", **options):
        opened.append(Sandbox(backend, name="alice", store=store, **options))
        return opened[-1]

    yield alice
    for box in opened:
        box.close(save=False)


@pytest.fixture
def disk():
    with SmallDisk("disk") as disk:
        yield disk


def in_a_process(backend, body):
    program = f"import os, sys, time, sandbox\nbox = sandbox.Sandbox({backend!r}, name='alice', store='store')\n{body}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)


def test_a_session_is_made_kept_opened_again_and_deleted(alice, backend):
    with alice(backend) as box:
        box.write_file("upload.csv", "a,b")
        box.python("x = [1]")
        box.shell("export TZ=UTC0")
    with alice(backend) as box:
        assert box.python("x, open('upload.csv').read()").observation == "([1], 'a,b')"
        assert box.shell("echo $TZ").observation == "UTC0"
    box.delete()
    assert not os.listdir("store/conversations") and not os.listdir("store/blocks")
    assert alice(backend).python("'x' in globals()").observation == "False"


def test_a_second_opener_gets_a_clear_error(alice, any_backend):
    box = alice()
    assert "SandboxBusy: The session 'alice'" in in_a_process(any_backend, "").stderr
    for attempt in alice, lambda: Store("store").delete("alice"):
        with pytest.raises(SandboxBusy):
            attempt()
    box.delete()
    assert box.closed and alice().python("1").ok


@pytest.mark.parametrize("options", [{"name": "a"}, {"store": "store"}, {"name": "", "store": "store"}])
def test_a_name_and_a_store_go_together(options):
    with pytest.raises(ValueError, match="name"):
        Sandbox(**options)


def test_a_start_that_fails_leaves_the_session_free(alice):
    with pytest.raises(ValueError, match="no backend"):
        alice("none")
    assert alice().python("1").ok


def test_a_sandbox_with_no_store_cannot_flush(any_box):
    with pytest.raises(SandboxError, match="no store"):
        any_box.flush()


def test_each_kind_of_change_is_saved_behind_the_caller(alice):
    def write():
        open("by_a_helper", "w").close()

    box, stored = alice(), Store("store").conversation("alice")
    mark = box.checkpoint()
    Path("added").write_text("")
    changes = [
        lambda: box.write_file("f", ""),
        lambda: box.add("added"),
        lambda: box.call_isolated(write),
        lambda: box.python("x = 1"),
        box.reset,
        lambda: box.rewind(mark),
    ]
    for change in changes:
        before = stored.head_if_readable()
        change()
        assert eventually(lambda before=before: stored.head_if_readable() != before)


def test_a_program_that_ends_without_closing_loses_nothing(alice, any_backend):
    assert in_a_process(any_backend, "box.python('x = 1')").stderr == ""
    assert alice().python("x").observation == "1"


def test_a_killed_host_comes_back_and_the_next_result_says_what_is_gone(alice, any_backend):
    body = "box.python('x = 1'); box.flush(); box.write_file('late.csv', ''); os.kill(os.getpid(), 9)"
    assert in_a_process(any_backend, body).returncode == -9
    alice().close()  # which is no result, so the loss is still to be told
    box = alice()
    result = box.python("import os; x, os.listdir()")
    assert (result.value, result.state) == ("(1, [])", "lost")
    assert "What came after it is gone: the writing of `late.csv`." in result.observation
    box.close()
    assert alice().python("x").observation == "1"


def test_a_change_is_saved_before_a_long_call_holds_the_sandbox(alice, any_backend):
    body = "box.python('x = 1'); box.python('print(); import time; time.sleep(20)', on_output=lambda _: os.kill(os.getpid(), 9))"
    assert in_a_process(any_backend, body).returncode == -9
    result = alice().python("x")
    assert result.value == "1" and "gone: python `print(); import time" in result.observation


def test_a_host_that_is_killed_before_the_first_save_is_told_of_too(alice, any_backend):
    in_a_process(any_backend, "box.write_file('f', ''); os.kill(os.getpid(), 9)")
    result = alice().python("1")
    assert result.state == "lost" and "the writing of `f`" in result.observation


def test_a_dead_guest_comes_back_at_the_stored_state(alice, backend):
    box = alice(backend)
    box.python("x = 1; open('f', 'w').write('kept')")
    box.flush()
    kill_supervisor(box)
    assert box.read_file("f") == b"kept"
    result = box.python("x")
    assert result.value == "1" and "came back" in result.observation
    assert result.state == "kept" or backend == "remote"  # where finding the processes counts as a change
    kill = killer_of(box)
    result = box.python("x = 2; print(); import time; time.sleep(20)", on_output=lambda _: kill())
    assert result.status == "crashed" and "what this call did is gone" in result.observation
    assert "define them again" not in result.observation and box.python("x").observation == "1"


def test_a_call_that_never_reached_a_dead_guest_runs_in_the_new_one(alice):
    box = alice()
    box.python("x = 1")
    box.flush()
    kill_supervisor(box)
    result = box.python("x += 1; x")
    assert result.status == "crashed" if box.backend == "docker" and not result.ok else result.value == "2"


def test_variables_come_back_when_only_the_interpreter_and_its_standby_are_lost(alice):
    box = alice()
    box.python("import os, random; x = 1")
    box.flush()
    box.python("random.setstate = None")  # so that no standby wakes
    box.write_file("newer", "")
    result = box.python("os._exit(1)")
    assert "the variables came back at the last stored state" in result.observation
    assert box.python("x, os.listdir()").value == "(1, ['newer'])"


def test_a_guest_that_cannot_start_again_is_an_error_that_can_be_retried(alice):
    def launch(name, spec):
        if is_broken:
            raise SandboxError("The engine is down.")
        return backends.launch(name, spec)

    is_broken = False
    box = alice(launcher=launch)
    box.python("x = 1")
    box.flush()
    is_broken = True
    kill_supervisor(box)
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"try again\. The engine is down"):
            box.python("x")
    is_broken = False
    assert box.python("x").value == "1"


def test_a_save_that_fails_keeps_the_sandbox_and_is_tried_again(alice, disk):
    box, stored = alice(store="disk/store"), Store("disk/store").conversation("alice")
    box.python("x = 1")
    box.flush()
    before = stored.head()
    with disk.full():
        box.python("import os; x = os.urandom(1 << 20)")
        for attempt in box.flush, box.close:
            with pytest.raises(StoreFull, match="disk"):
                attempt()
        assert box.python("len(x)").observation == "1048576" and stored.head() == before
    assert eventually(lambda: stored.head() != before)
    box.close()
    assert alice(store="disk/store").python("len(x)").observation == "1048576"


def test_a_session_that_is_given_up_in_a_full_store_says_so_later(alice):
    box = alice(store=Store("store", max_mb=1))
    box.python("x = 1")
    box.flush()
    box.python("import os; x = os.urandom(2 << 20)")
    with pytest.raises(StoreFull, match="max_mb"):
        box.close()
    box.close(save=False)
    result = alice().python("x")
    assert (result.value, result.state) == ("1", "lost") and "os.urandom" in result.observation


def test_a_session_wakes_and_closes_on_a_full_disk(alice, disk):
    with alice(store="disk/store") as box:
        box.python("x = 1")
    with disk.full(), alice(store="disk/store") as box:
        assert box.variables()["x"] == "int"
        box.close(save=False)
    assert alice(store="disk/store").python("x").value == "1"


def test_a_restore_that_fails_for_a_passing_reason_costs_nothing(alice, monkeypatch):
    with alice() as box:
        box.python("x = bytes(3 << 20); open('f', 'wb').write(x)")
    with pytest.raises(SandboxError, match="disk_mb"):
        alice(limits=Limits(disk_mb=1))
    read_block = Store.read_block
    for failing in range(1, 6):
        reads = iter(range(1, 99))

        def read(store, name, failing=failing, reads=reads):
            if next(reads) == failing:
                raise OSError(5, "Input/output error")
            return read_block(store, name)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "read_block", read)
            try:
                alice().close()
            except SandboxError as error:
                assert "ry again" in str(error) and not isinstance(error, StateDamaged)
    assert alice().python("len(x)").observation == str(3 << 20)


@pytest.mark.parametrize("part", ["block", "head", "no head"])
def test_a_damaged_state_is_an_error_that_offers_an_older_one(alice, part):
    with alice() as box:
        for text in "older", "latest":
            box.write_file("f", text)
            box.flush()
            time.sleep(0.02)
    if part == "block":
        damage_block("store", b"latest")
    elif part == "head":
        damage_heads("store")
    else:
        next(Path("store").glob("conversations/*/head")).unlink()
    for _ in range(2):
        with pytest.raises(StateDamaged, match="revert") as raised:
            alice()
    with pytest.raises(SandboxError, match="no whole state"):
        Store("store").revert("alice", "other")
    Store("store").revert("alice", raised.value.older_state)
    result = alice().shell("cat f")
    assert result.stdout == ("older" if part == "block" else "latest")
    assert f"went back to its state {raised.value.older_state}" in result.observation


def test_a_live_session_outlasts_damage_to_its_store(alice):
    box = alice()
    box.python("x = 1")
    box.flush()
    damage_heads("store")
    box.close()
    assert alice().python("x").observation == "1"


def test_restore_finds_damage_before_it_touches_the_live_session(any_box):
    class Memory(dict):
        has, put, get = dict.__contains__, dict.__setitem__, dict.__getitem__

    any_box.python("x = 1; open('f', 'w').write('1')")
    state = any_box.save_to(blocks := Memory())
    any_box.python("x = 2; open('f', 'w').write('2')")
    for name in blocks:
        with pytest.raises(StateDamaged):
            any_box.restore(state, Memory(blocks | {name: b"rot"}))
        assert any_box.python("x, open('f').read()").observation == "(2, '2')"


def test_what_a_restore_lacks_is_told_once(alice):
    with alice() as box:
        box.python("numbers = (n for n in 'ab'); x = 1")
        with box.fork() as twin:
            assert "without these variables: numbers" in twin.shell("true").observation
    with alice() as box:
        assert "without these variables: numbers" in box.python("x").observation
        assert box.python("x").observation == "1"
    with alice() as box:
        assert box.python("x").observation == "1" and "numbers" in box.missing


def test_what_a_thread_does_after_the_last_call_is_saved_at_close(alice):
    with alice() as box:
        box.python("import threading; threading.Timer(1, lambda: open('done', 'w').close()).start()")
        box.flush()
        assert eventually(lambda: "done" in box.list_files())
    assert "done" in alice().list_files()


def test_closing_stops_a_call_and_keeps_what_it_did(alice):
    box, started = alice(), threading.Event()
    code = "x = 1; print(); import time; time.sleep(20)"
    (caller := threading.Thread(target=lambda: box.python(code, on_output=lambda _: started.set()))).start()
    assert started.wait(30)
    box.close()
    caller.join()
    assert alice().python("x").value == "1"


def test_files_are_shared_once_and_a_change_on_the_host_is_told(alice):
    for name in "edited", "deleted", "changed", "later":
        Path(name).write_text("host")
    with alice(files=["edited", "deleted", "changed"]) as box:
        box.python("import os; os.remove('deleted'); open('edited', 'w').write('session')")
    Path("changed").write_text("host again")
    result = alice(files=["edited", "deleted", "changed", "later"]).shell("grep . *")
    assert result.stdout == "changed:host\nedited:session\nlater:host\n"
    assert result.notes == ["These have changed on the host since they were shared: changed"]


def test_a_saved_file_is_loaded_under_a_new_name_and_never_over_a_session(alice, any_box, any_backend):
    any_box.python("x = 1")
    any_box.save("work.sandcell")
    with Sandbox.load("work.sandcell", any_backend, name="alice", store="store") as box:
        box.python("x += 1")
    with pytest.raises(SandboxError, match="already"):
        Sandbox.load("work.sandcell", any_backend, name="alice", store="store")
    assert alice().python("x").observation == "2"


def test_a_named_session_of_the_first_format_opens(alice):
    """Its host was killed, and it must never be made anew."""
    shutil.unpack_archive(CASES / "store-2.tar.gz", ".", filter="data")
    Path("shared.txt").write_text("changed since")
    result = alice(files="shared.txt").python("prices, open('shared.txt').read()")
    assert result.value == "([12, 30], 'shared')"
    assert "gone: the writing of `late.csv`" in result.notes[0] and "shared.txt" in result.notes[1]


def test_limits_that_are_too_low_to_load_a_session_cost_it_nothing(alice):
    with alice() as box:
        box.python("small = 1; big = [str(n) for n in range(1_500_000)]")
    with pytest.raises(SandboxError, match=r"whole in the store\. Try again with memory_mb"):
        alice(limits=Limits(memory_mb=64))
    assert alice().python("small, len(big)").observation == "(1, 1500000)"


def test_a_state_whose_variables_did_not_load_is_kept_by_name(alice):
    Path("lib").mkdir()
    Path("lib/rare.py").write_text("class Thing: pass")
    with alice(mounts="lib") as box:
        box.python("import sys; sys.path.append('lib'); import rare; thing = rare.Thing(); thing.n = 5")
    with alice() as box:
        name = re.search(r"state (\w+) still has them", box.python("1").observation)[1]
        for number in range(4):
            box.write_file("f", str(number))
            box.flush()
    Store("store").revert("alice", name)
    assert alice(mounts="lib").python("thing.n").value == "5"


@pytest.mark.parametrize("harm", [lambda: damage_block("store", b"text"), lambda: shutil.rmtree("store")])
def test_closing_mends_a_store_that_was_harmed_under_a_live_session(alice, harm):
    with alice() as box:
        box.write_file("f", "text")
        box.flush()
        harm()
        assert box.python("x = 1; open('f').read()").observation == "'text'"
    assert alice().python("x, open('f').read()").observation == "(1, 'text')"


def test_a_restore_that_is_interrupted_stores_no_half(alice):
    class Interrupting(dict):
        has, put = dict.__contains__, dict.__setitem__

        def get(self, name):
            if box.revision != before:
                raise KeyboardInterrupt
            return self[name]

    box = alice()
    box.python("x = 1; open('f', 'w').write('1')")
    state, before = box.save_to(blocks := Interrupting()), box.revision
    with pytest.raises(KeyboardInterrupt):
        box.restore(state, blocks)
    box.close()
    assert alice().python("x, open('f').read()").value == "(1, '1')"


def test_flush_raises_for_a_change_that_was_lost_and_a_cancelled_call_does_not_use_up_the_note(alice):
    box = alice(store=Store("store", max_mb=1))
    box.flush()
    box.write_file("first", "")
    box.flush()
    box.write_file("large", os.urandom(2 << 20))
    kill_supervisor(box)
    with pytest.raises(SandboxError, match="gone: the writing of `large`"):
        box.flush()
    (cancel := threading.Event()).set()
    box.python("1", cancel=cancel)
    assert box.python("1").state == "lost"


def test_what_a_client_has_flushed_outlasts_a_guests_death_at_a_server(server):
    with server.box(name="alice", store="store") as box:
        box.python("x = 1")
        time.sleep(1)  # so that the server has a state of its own, which is then behind
        kill = killer_of(box)
        box.python("x = 2")
        box.flush()
        kill()
        assert "came back" in box.python("x").observation and box.python("x").observation == "2"


def test_a_session_that_is_saved_once_for_each_opening_has_older_states(alice):
    for text in "older", "latest":
        with alice() as box:
            box.write_file("f", text)
    damage_block("store", b"latest")
    with pytest.raises(StateDamaged, match="revert"):
        alice()


def test_a_file_that_was_added_is_followed_like_one_of_files(alice):
    Path("a").write_text("1")
    with alice() as box:
        box.add("a")
    with alice(files="a") as box:
        assert box.take_notes() == []
    Path("a").write_text("22")
    with alice(files="a") as box:
        assert "changed on the host" in box.take_notes()[0]
        Path("a").write_text("333")
        box.add("a", replace=True)
    assert alice(files="a").shell("cat a").observation == "333"


def test_only_a_few_sessions_save_at_a_time_and_a_slow_one_does_not_hold_up_the_rest(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(schedule, "_places", schedule._Places())
    monkeypatch.setattr(schedule, "_PLACE_SECONDS", 60)
    saving, may_end = [], threading.Event()

    def start():
        def save():
            saving.append(each)
            may_end.wait(30)
            each.cancel()

        (each := schedule.Schedule(save, finishes_at_exit=False)).save_now()

    try:
        for _ in range(3):
            start()
        assert eventually(lambda: saving) and not eventually(lambda: len(saving) > 1, 0.2)
        may_end.set()
        assert eventually(lambda: len(saving) == 3)
        may_end.clear()
        monkeypatch.setattr(schedule, "_PLACE_SECONDS", 0.05)
        for _ in range(3):
            start()
        assert eventually(lambda: len(saving) == 6)
    finally:
        may_end.set()
