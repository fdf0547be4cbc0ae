"""Files that stay whole however a transfer ends, and folders of any depth."""

import itertools
import json
import os
import signal

import pytest

from sandbox import Limits, Sandbox, SandboxError
from sandbox.guest.linux.trees import remove_tree
from sandbox.host import transfer

MB = 1 << 20
DEEP = "/".join("d" * 1100)


@pytest.fixture
def cut_short(monkeypatch):
    """Has the next transfer raise after two frames."""
    frames = transfer.framefuls

    def arm(error):
        def two_frames(*arguments):
            monkeypatch.setattr(transfer, "framefuls", frames)
            yield from itertools.islice(frames(*arguments), 2)
            raise error

        monkeypatch.setattr(transfer, "framefuls", two_frames)

    return arm


def test_a_transfer_that_stops_leaves_the_old_file_and_nothing_else(backend, cut_short, tmp_path):
    with Sandbox(backend, limits=Limits(disk_mb=12)) as box:
        # The second size has no room beside the old file. SystemExit stands for a client that says no more.
        for size, error in itertools.product((3 * MB, 8 * MB), (KeyboardInterrupt, SystemExit)):
            old, new = os.urandom(size), os.urandom(size + 5)
            (tmp_path / "f").write_bytes(new)
            box.write_file("f", old)
            for write in (box.write_file, lambda *_: box.add(tmp_path / "f", replace=True)):
                cut_short(error)
                with pytest.raises(error):
                    write("f", new)
                assert box.read_file("f") == old and box.shell("ls -A").stdout == "f\n"
            cut_short(error)
            with pytest.raises(error):
                box.write_file("other", bytes(3 * MB))
            assert box.list_files() == {"f": size}
            box.write_file("f", new)
            assert box.read_file("f") == new
        assert box.python(f"open('rest', 'wb').write(bytes({3 * MB}))").files == ["rest"]  # the room is back


def test_a_replaced_file_keeps_its_mode_and_its_other_names(any_box):
    any_box.write_file("a", b"old")
    any_box.write_file("b", b"old")
    any_box.python("import os\nos.chmod('a', 0o750); os.link('b', 'twin'); os.symlink('a', 'link')")
    for data in (os.urandom(2 * MB), b"short"):
        any_box.write_file("a", data)
        any_box.write_file("b", data)
        assert any_box.read_file("a") == any_box.read_file("twin") == data
        assert any_box.python("oct(os.stat('a').st_mode)").observation == "'0o100750'"
        with pytest.raises(OSError, match="link"):
            any_box.write_file("link", data)


def test_a_replacement_with_no_room_on_disk_or_in_memory_is_refused_whole(any_backend):
    with Sandbox(any_backend, limits=Limits(disk_mb=50, memory_mb=32)) as box:
        box.write_file("f", old := b"1" * (33 * MB))
        with pytest.raises(OSError, match="beside the old one"):
            box.write_file("f", b"2" * (33 * MB))
        assert box.read_file("f") == old


def test_an_exception_from_a_signal_handler_cuts_no_frame(any_box, monkeypatch):
    def give_up(number, frame):
        raise TimeoutError

    def send_and_signal(*arguments):
        monkeypatch.undo()
        send(*arguments)
        signal.raise_signal(signal.SIGUSR1)

    any_box.python("x = 1")
    any_box.write_file("f", b"old")
    send = (jail := any_box.core.connection.channel._jail).send
    monkeypatch.setattr(jail, "send", send_and_signal)
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            any_box.write_file("f", bytes(3 * MB))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert any_box.read_file("f") == b"old" and any_box.python("x").observation == "1"


def test_folders_may_be_1100_deep(any_box, tmp_path):
    box = any_box
    dig = "import os\ntop = os.getcwd()\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\n"
    assert box.python(f"{dig}open('f', 'w').write('1'); os.chdir(top)").files == [f"{DEEP}/f"]
    assert box.list_files() == {f"{DEEP}/f": 1}
    mark = box.checkpoint()
    box.write_file(f"{DEEP}/f", "2")
    box.rewind(mark)
    box.save(tmp_path / "saved")
    box.reset()
    try:
        assert [path.read_text() for path in box.save_files(f"{DEEP}/f", tmp_path / "out")] == ["1"]
    finally:
        remove_tree(str(tmp_path / "out"))
    assert box.restarts == 0


def test_a_path_that_is_too_long_is_named_as_that(box):
    result = box.python("import os\nos.makedirs('/'.join(['x' * 200] * 16))")
    assert "path is too long" in result.error and "disk" not in result.observation
    with pytest.raises(OSError, match="too long"):
        box.write_file("/".join(["销" * 80] * 13), b"")
    assert box.python("1").observation == "1"


def test_a_mount_may_be_1100_deep(tmp_path):
    (folder := tmp_path / "lake").mkdir()
    for _ in range(1100):
        (folder := folder / "d").mkdir()
    (folder / "f").write_text("1")
    try:
        with Sandbox(mounts=tmp_path / "lake") as box:
            assert box.list_files() == {f"lake/{DEEP}/f": 1}
    finally:
        remove_tree(str(tmp_path / "lake"))


def test_a_shared_folder_with_too_long_a_path_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in "lake", *["x" * 200] * 22:
        os.mkdir(step)
        os.chdir(step)
    os.chdir(tmp_path)
    try:
        for option in "mounts", "files":
            with pytest.raises(SandboxError, match="lake: a path in it is too long"):
                Sandbox(**{option: "lake"})
    finally:
        remove_tree("lake")


def test_a_plain_chart_starts_no_command(any_backend, tmp_path):
    with Sandbox(any_backend, audit=tmp_path / "log") as box:
        assert box.python("import matplotlib.pyplot as plt\nplt.plot([1, 2])").files == ["figure-1.png"]
        assert box.python("import subprocess\nsubprocess.run(['fc-list'])").status == "denied"
    tools = [json.loads(line)["tool"] for line in (tmp_path / "log").read_text().splitlines()]
    assert tools == ["python", "python", "terminal"]
