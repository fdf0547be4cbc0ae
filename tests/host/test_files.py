import hashlib
import os
import random

import pytest
from support import eventually, need

from sandbox import Limits, Sandbox, SandboxError
from sandbox.guest.linux import kernel
from sandbox.guest.supervisor.disk import DiskTracker

BYTES = bytes(range(256)) + b"\r\n"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "我的 data"
    (folder / "sub dir" / "empty").mkdir(parents=True)
    (folder / "sub dir" / "销量 1.bin").write_bytes(BYTES)
    (folder / "run.sh").write_text("x")
    (folder / "run.sh").chmod(0o751)
    for path in (folder / "run.sh", folder / "sub dir"):
        os.utime(path, ns=(1, 1_234_567_890_123_456_789))
    return folder


def test_a_copy_keeps_names_bytes_modes_and_times_and_spares_the_original(backend, folder):
    with Sandbox(backend, files=[folder]) as box:
        assert box.list_files() == {"我的 data/run.sh": 1, "我的 data/sub dir/销量 1.bin": 258}
        assert box.read_file("我的 data/sub dir/销量 1.bin") == BYTES
        facts = box.python(
            "import os\nos.chdir('我的 data')\ns = os.stat('run.sh')\n"
            "oct(s.st_mode), s.st_mtime_ns, os.stat('sub dir').st_mtime_ns, os.path.isdir('sub dir/empty')"
        )
        assert (
            facts.value == "('0o100751', 1234567890123456789, 1234567890123456789, True)" and not facts.files
        )
        assert box.python("open('run.sh', 'w').write('y')").files == ["我的 data/run.sh"]
    assert (folder / "run.sh").read_text() == "x"


def test_a_dot_puts_the_contents_at_the_top_without_secrets_or_links_out(
    any_backend, folder, monkeypatch, caplog
):
    (folder.parent / "outside").write_text("s")
    (folder / ".git").mkdir()
    for name in (".env.local", "server.PEM", ".git/config"):
        (folder / name).write_text("s")
    for link, target in {"out": "../outside", "alias": ".env.local", "same": "run.sh", "loop": "."}.items():
        (folder / link).symlink_to(target)
    os.mkfifo(folder / "pipe")
    monkeypatch.chdir(folder)
    with Sandbox(any_backend, files=["."]) as box:
        assert sorted(box.list_files()) == ["run.sh", "sub dir/销量 1.bin"]
        assert box.shell("readlink same loop").stdout == "run.sh\n.\n"
        assert box.withheld == [".env.local", ".git/config", "alias", "out", "pipe", "server.PEM"]
    assert ".env.local" in caplog.text


def test_a_mount_is_read_under_its_name_by_both_tools(backend, folder):
    (folder.parent / "one.txt").write_text("1")
    with Sandbox(backend, mounts=[folder, folder.parent / "one.txt"]) as box:
        assert box.python("open('我的 data/sub dir/销量 1.bin', 'rb').read()").value == repr(BYTES)
        assert box.read_file("我的 data/sub dir/销量 1.bin") == BYTES and box.read_file("one.txt") == b"1"
        assert box.shell("cd '我的 data' && ls").stdout == "run.sh\nsub dir\n"
        assert box.list_files() == {"我的 data/run.sh": 1, "我的 data/sub dir/销量 1.bin": 258, "one.txt": 1}
        with pytest.raises(PermissionError):
            box.write_file("我的 data/new", b"")
    assert (folder / "run.sh").exists()


def test_walks_see_into_a_mount_that_is_larger_than_the_disk_limit(backend, folder):
    (folder / "big.log").write_bytes(b"needle\n" + b"x" * (3 << 20))
    (folder / ".env").write_text("needle")
    with Sandbox(backend, mounts=[folder], limits=Limits(disk_mb=1)) as box:
        assert box.shell("find . -type f -name '*.log'").stdout == "./我的 data/big.log\n"
        assert box.shell("grep -rl needle .").stdout == "./我的 data/big.log\n"
        assert box.python("import pathlib\nlen(list(pathlib.Path().rglob('*.log')))").observation == "1"
        assert box.withheld == ["我的 data/.env"]


def test_a_200_mb_file_and_10_000_files_go_in_and_out(backend, tmp_path):
    data = random.Random(1).randbytes(1 << 20) * 200 + b"end"
    (tmp_path / "big").write_bytes(data)
    (tmp_path / "many").mkdir()
    for number in range(10_000):
        (tmp_path / "many" / f"{number}.txt").write_text(str(number))
    with Sandbox(backend, files=[tmp_path / "big", tmp_path / "many"]) as box:
        assert box.shell("sha256sum big").stdout.split()[0] == hashlib.sha256(data).hexdigest()
        assert box.read_file("big") == data
        total = box.python("import glob\nsum(int(open(p).read()) for p in glob.glob('many/*'))")
        assert (total.value, total.files) == ("49995000", [])
    (tmp_path / "big").unlink()


def test_what_cannot_be_shared_is_refused_by_name(any_backend, tmp_path):
    with open(tmp_path / "huge", "wb") as sparse:
        sparse.truncate(1 << 36)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "b").touch()
    cases = {"disk_mb": ["huge"], "nothing: there is no such": ["nothing"], "both named b": ["b", "b/b"]}
    for message, names in cases.items():
        with pytest.raises(SandboxError, match=message):
            Sandbox(any_backend, files=[tmp_path / name for name in names])


def test_a_write_with_no_room_leaves_the_older_file_whole(backend):
    with Sandbox(backend, limits=Limits(disk_mb=4)) as box:
        box.write_file("a", b"1" * (3 << 20))
        box.write_file("a", b"2" * (3 << 20))
        with pytest.raises(OSError, match="disk_mb"):
            box.write_file("a", b"3" * (5 << 20))
        assert box.read_file("a") == b"2" * (3 << 20) and box.read_file("a", head=2) == b"22"


def test_a_file_that_cannot_be_read_gives_the_usual_error(box):
    box.write_file("d/f", b"")
    assert box.read_file(f"{box.workspace}/d/f") == b""
    for path, error in {
        "no": FileNotFoundError,
        "d": IsADirectoryError,
        "/etc/os-release": PermissionError,
    }.items():
        with pytest.raises(error, match=path):
            box.read_file(path)


def test_files_names_what_this_call_made_or_changed(box):
    box.write_file("old", b"1")
    made = box.python(
        "import os\nos.makedirs('a/b')\nfor p in ('a/b/c', 'gone'): open(p, 'w').close()\nos.remove('gone')"
    )
    assert made.files == ["a/b/c"]
    assert box.python("open('old').read()").files == []
    assert box.python("open('old', 'w').write('2')").files == ["old"]
    assert box.python("os.rename('a', 'z')").files == ["z/b/c"]
    assert box.python("open('z/b/d', 'w').close()").files == ["z/b/d"]


def test_a_link_in_a_folders_place_is_not_taken_for_the_folder(box):
    box.write_file("d/a", b"")
    assert box.python("import os\nos.rename('d', 'z'); os.symlink('z', 'd'); open('z/a', 'w')").files == [
        "z/a"
    ]


def test_changes_are_found_without_inotify(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("no instance left")

    monkeypatch.setattr(kernel, "call", refuse)
    (tmp_path / "old").write_text("1")
    disk = DiskTracker([str(tmp_path)], [], str(tmp_path))
    (tmp_path / "old").unlink()
    (tmp_path / "new").write_bytes(bytes(5000))
    disk.refresh()
    assert (disk.take_changes()[0], disk.used) == (["new"], 3 * 4096)


def test_saving_numbers_taken_names_and_follows_no_link(any_box, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "a.csv").write_text("mine")
    (out / "d").symlink_to(tmp_path)
    for name in ("a.csv", "d/x", "e\x1b"):
        any_box.write_file(name, b"new")
    saved = any_box.save_files(["a.csv", "d/x", "gone", "e\x1b"], out)
    assert [str(path.relative_to(out)) for path in saved] == ["a-2.csv", "d-2/x", "e_"]
    assert (out / "a.csv").read_text() == "mine"


def test_shown_and_open_figures_become_pngs_once(box):
    shown = box.python("import matplotlib.pyplot as plt\nfor n in (1, 2):\n    plt.plot([n, 3]); plt.show()")
    assert (shown.files, shown.stderr) == (["figure-1.png", "figure-2.png"], "")
    assert box.read_file("figure-1.png", head=4) == b"\x89PNG"
    assert box.python("plt.plot([1, 2])").files == ["figure-3.png"]
    assert box.python("x = 1").files == []
    assert box.python("plt.savefig('mine.png'); plt.show(); len(plt.get_fignums())").files == ["mine.png"]
    assert len(box.read_file("mine.png")) > 8000  # the earlier call's line is on it
    assert box.python("plt.savefig('late.png')").files == ["late.png"]
    assert box.read_file("late.png") == box.read_file("mine.png")


@pytest.mark.parametrize(
    "choice",
    ["", "plt.style.use('ggplot')", "matplotlib.use('Agg'); plt.rcParams['font.sans-serif'] = ['SimHei']"],
)
def test_chinese_labels_have_glyphs_in_the_image(choice):
    # With no glyphs, any two labels of one length are the same row of boxes.
    code = f"""import matplotlib, matplotlib.pyplot as plt
{choice}
for label in ('北京', '上海'):
    plt.bar([label], [1]); plt.tight_layout(); plt.savefig('a.pdf'); plt.show()"""
    with Sandbox(need("docker")) as box:
        result = box.python(code)
        assert (result.files, result.stderr) == (["a.pdf", "figure-1.png", "figure-2.png"], "")
        assert box.read_file("figure-1.png") != box.read_file("figure-2.png")


def test_a_threads_changes_are_reported_whatever_the_host_does_meanwhile(box):
    def made_in_the_background(name):
        box.python(f"import threading\nthreading.Timer(0.5, lambda: open({name!r}, 'w').close()).start()")
        assert eventually(lambda: name in box.list_files())

    made_in_the_background("theirs")
    box.write_file("d/mine", b"")
    assert box.python("1").files == ["theirs"]
    made_in_the_background("last")
    assert (box.take_written(), box.take_written()) == (["theirs", "last"], [])


def test_more_files_than_a_result_names_are_counted_and_can_be_taken(box):
    result = box.python("for n in range(21_000): open(str(n), 'w').close()", timeout=120)
    assert len(result.files) == 10_000 and "and 20,990 more" in result.observation
    assert sorted(map(int, box.take_written())) == list(range(21_000))


def test_caches_are_no_results(box):
    paths = ["__pycache__/a.pyc", "r/.git/index", "r/.pytest_cache/v/a", "index", "r/.git/HEAD"]
    code = f"import os\nfor p in {paths}: os.makedirs(os.path.dirname(p) or '.', exist_ok=True); open(p, 'w').close()"
    assert box.python(code).files == box.take_written() == ["index"]


@pytest.mark.parametrize("size", [(1 << 20) - 1, 1 << 20, (1 << 20) + 1, 11 << 20])
def test_pieces_that_travel_together_stay_in_order(any_box, tmp_path, size):
    any_box.write_file("a", data := os.urandom(size))
    assert any_box.read_file("a") == data
    for head in 0, 1 << 20, (1 << 20) + 5, 20 << 20:
        assert any_box.read_file("a", head=head) == data[:head]
    for number in range(12):
        any_box.write_file(f"{number}", f"{number}")
    names = ["0", "a", "gone", *map(str, range(1, 12))]
    saved = any_box.save_files(names, tmp_path)
    assert [path.read_bytes() for path in saved] == [b"0", data, *(b"%d" % n for n in range(1, 12))]


def test_a_failure_among_many_frames_is_told_and_the_sandbox_goes_on(any_box, tmp_path):
    for name in "abc":
        (tmp_path / name).write_bytes(bytes(5 << 20))
    any_box.python("import os\nos.symlink('/tmp/elsewhere', 'b')")
    with pytest.raises(SandboxError, match="Cannot share b: A symbolic link"):
        any_box.add(*(tmp_path / name for name in "abc"))
    assert (
        any_box.python("os.path.exists('/tmp/elsewhere'), os.path.getsize('a') >> 20").value == "(False, 5)"
    )
