"""What a fork shares with the call that is killed is put back by a rollback, or is named."""

KILL = "\nimport os; os._exit(1)"


def test_shared_memory_folders_and_children_are_right_after_a_rollback(box):
    setup = """import mmap, multiprocessing, os, subprocess, time
count = multiprocessing.Value('i', 1); page = mmap.mmap(-1, 4); tickets = multiprocessing.Semaphore(2)
for name in 'abc': open(name, 'w').close()
entries = os.scandir()
running, failed = subprocess.Popen(['sleep', '60']), subprocess.Popen(['false'])
os.waitid(os.P_PID, failed.pid, os.WEXITED | os.WNOWAIT)
worker = multiprocessing.Process(target=time.sleep, args=[60]); worker.start()"""
    assert box.python(setup).ok
    change = (
        "count.get_lock().acquire(); count.value = 2; page[:] = b'abcd'; tickets.release(); list(entries)"
    )
    assert box.python(change + KILL).state == "rolled_back"
    probe = "count.value, page[:], tickets.get_value(), len(list(entries)), running.wait(), failed.poll(), worker.exitcode"
    assert box.python(probe, timeout=5).observation == r"(1, b'\x00\x00\x00\x00', 2, 3, -9, 1, -9)"


def test_what_a_rollback_cannot_bring_back_is_named(any_box):
    setup = "import asyncio, mmap\nlarge = mmap.mmap(-1, 17 << 20)\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(99))"
    assert any_box.python(setup).ok
    note = (
        "The rollback did not bring back: the contents of shared memory beyond 16 MB, a pending asyncio task"
    )
    assert note in any_box.python(KILL).observation
    assert any_box.python("del large").ok and "did not bring back" not in any_box.python(KILL).observation
