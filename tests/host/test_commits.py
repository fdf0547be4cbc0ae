"""git can commit in a sandbox, and nothing of its folder comes out as a result."""

import pytest
from made_up import git, write
from support import need

from sandbox import Sandbox
from sandbox.backends import NAMES
from sandbox.wire.git_paths import is_in_git


@pytest.mark.parametrize("name", NAMES)
def test_a_project_can_be_committed_to_and_no_repository_is_saved(name, tmp_path):
    git(folder := write(tmp_path / "project", {"a.txt": "a", ".env": "KEY=1"}), "init")
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-m", "first")
    with Sandbox(need(name), project=folder) as box:
        result = box.shell("git mv a.txt b.txt && git add -A && git commit -qm 改名")
        assert (result.ok, result.stderr, result.files) == (True, "", ["b.txt"])
        shown = box.shell("git show --name-status --format='%an <%ae> %s'").stdout
        assert shown == "Sandcell <sandcell@localhost> 改名\n\nR100\ta.txt\tb.txt\n"
        assert not box.shell("git show HEAD:.env").ok
        planted = ["sub/.GIT/config", "x/.git", "bare/HEAD"]
        write_them = "os.makedirs(os.path.dirname(p)); open(p, 'w').write('ref: refs/heads/main')"
        assert box.python(f"import os\nfor p in {planted}: {write_them}").files == ["bare/HEAD"]
        assert box.take_written() == ["b.txt", "bare/HEAD"]
        assert box.save_files([".git/config", *planted], tmp_path / "out") == [tmp_path / "out/bare/HEAD.txt"]


def test_gits_folder_is_known_in_each_spelling():
    assert all(
        map(
            is_in_git,
            [".git", "a/.Git/b", ".git. /c", "GIT~1/c", ".git::$INDEX_ALLOCATION/c", ".g\u200cit/c"],
        )
    )
    assert not any(map(is_in_git, [".gitignore", ".github/a", "a.git/b", "git/a", "git~"]))
