import os

import pytest

from sandbox import SandboxError


def test_add_loses_nothing_unless_told_to(box, tmp_path):
    jan, feb = (tmp_path / month / "data" for month in ("jan", "feb"))
    for folder in jan, feb:
        folder.mkdir(parents=True)
        (folder / "sales.csv").write_text(folder.parent.name)
        os.utime(folder / "sales.csv", (5, 5))
    (feb / "more.csv").touch()

    def is_refused(path, and_keeps):
        with pytest.raises(SandboxError, match=r"another data/sales\.csv.*replace=True"):
            box.add(path)
        return box.read_file("data/sales.csv") == and_keeps

    box.add(jan)
    assert box.add(jan) == ["data"]
    assert is_refused(feb, and_keeps=b"jan") and list(box.list_files()) == ["data/sales.csv"]
    box.python("import os; open('data/sales.csv', 'w').write('own'); os.utime('data/sales.csv', (5, 5))")
    assert is_refused(jan, and_keeps=b"own")
    box.add(jan, replace=True)
    for text in b"one", b"two":
        (jan / "sales.csv").write_bytes(text)
        box.add(jan)
        assert box.read_file("data/sales.csv") == text
    box.write_file("data/sales.csv", "own")
    (jan / "sales.csv").write_text("six")
    assert is_refused(jan, and_keeps=b"own")
    box.python("os.remove('data/sales.csv')")
    assert box.add(feb) == ["data"] and box.read_file("data/sales.csv") == b"feb"


def test_caches_links_and_read_only_files_do_not_stand_in_the_way_of_a_refresh(box, tmp_path):
    (app := tmp_path / "app").joinpath("__pycache__").mkdir(parents=True)
    for name in "a.txt", "fixed.txt", "__pycache__/a.pyc":
        (app / name).write_text("old")
    (app / "fixed.txt").chmod(0o444)
    (app / "link").symlink_to(app / "a.txt")
    box.add(app)
    box.write_file("app/__pycache__/a.pyc", "rebuilt")
    (app / "a.txt").write_text("new")
    box.add(app)
    assert box.python("open('app/link').read()").value == "'new'"
