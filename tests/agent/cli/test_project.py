"""`--project` and `--exclude`. tests/projects has the rest."""

from pathlib import Path

from made_up import shop
from scripted import call
from wheels import make_wheel, only_source


def test_a_chat_shows_only_its_own_changes_and_comes_back_with_its_project(sandcell, model, tmp_path):
    project = shop(tmp_path / "shop")
    with only_source(tmp_path / "wheels", tmp_path / "cache") as index:
        for name in "helper", "pytest":  # nothing here runs a test
            make_wheel(index, name, "1.0")
        model.script += [call("python", code="open('src/shop/new.py', 'w').write('N = 7')"), "Made."]
        flags = "--name", "work", "--project", "shop", "--exclude", "*.md"
        first = sandcell("chat", *flags, stdin=b"Make it.\n/diff\n/export steps.py")
        assert first.status == 0 and "src/shop/new.py" in first.out and "_version" not in first.out
        assert f"project={str(project)!r}" in Path("steps.py").read_text()

        (project / "backend.py").write_text((project / "backend.py").read_text() + "\n")
        model.script += [call("python", code="import helper, shop.new; shop.new.N * 6"), "Seen."]
        second = sandcell("chat", "--resume", "work", stdin=b"Look.\n/add shop\n/files")
        assert second.status == 0 and "42" in second.out
        assert "as they were: backend.py. " in second.err.replace('"', "")
        assert not [name for name in ("NOTES.md", "debug.log", "shop/src") if name in second.out]
        assert "did not begin with" in sandcell("chat", "--resume", "work", "--project", ".").err
