"""Which files a project's copy holds, and `exclude=`."""

import pytest
from made_up import git, write

from sandbox import Sandbox
from sandbox.host.project import plan_project

IGNORE = "# a\n*.log\n!keep.log\n/top\nbuild/\ndocs/**/*.tmp\ndata/*\n!data/small\n\\#x\nspace \n[\nhidden\n!hidden/back\n"
NAMES = """a.py a.log keep.log top sub/top sub/build build/a build/forced build/new/a docs/a.tmp docs/x/y/a.tmp a.tmp
    data/big data/small/a #x space hidden/back sub/a.log sub/own sub/deep/own own local 表.log 表.py"""


def copied(folder, exclude=()):
    _, share = plan_project(folder, [], 100, [], exclude)
    return {item.name for item in share.items if not item.is_folder and ".git/" not in item.name}


@pytest.fixture
def repository(tmp_path):
    files = dict.fromkeys(NAMES.split(), "") | {".gitignore": IGNORE, "sub/.gitignore": "!a.log\r\n/own\r\n"}
    git(write(tmp_path, files), "init")
    write(tmp_path, {".git/info/exclude": "local\n"})
    git(tmp_path, "add", "-f", "build/forced", "sub/top")
    return tmp_path


@pytest.mark.parametrize("inner", [".", "sub"])
def test_it_is_what_git_tracks_or_would_track(repository, inner):
    listed = git(repository / inner, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    assert copied(repository / inner) == set(filter(None, listed.split("\0")))


@pytest.mark.parametrize("how", ["--index-version=4", "--split-index", "--untracked-cache"])
def test_each_form_of_the_index_is_read(repository, how):
    git(repository, "update-index", how)
    assert "build/forced" in copied(repository)


def test_an_exclamation_mark_brings_back_what_git_ignores(repository):
    assert copied(repository, ["!build", "!/a.log"]) - copied(repository) == {
        "build/a",
        "build/new/a",
        "a.log",
    }


def test_a_repository_within_has_its_own_rules(repository):
    git(write(repository / "inner", {"a.log": "", "b": "", ".gitignore": "b"}), "init")
    assert {name for name in copied(repository) if "inner" in name} == {"inner/a.log", "inner/.gitignore"}


def test_with_no_repository_environments_stay_out_and_a_release_keeps_what_it_generated(tmp_path):
    clutter = [
        "env/pyvenv.cfg",
        "env/lib/a.py",
        "__pycache__/a.pyc",
        "node_modules/a",
        "sandcell-output/a.py",
    ]
    write(tmp_path, dict.fromkeys([*clutter, "a.py", "_version.py"], "") | {".gitignore": "_version.py"})
    assert copied(tmp_path) == {"a.py", ".gitignore"}
    assert copied(write(tmp_path, {"PKG-INFO": ""})) == {"a.py", ".gitignore", "_version.py", "PKG-INFO"}


def test_an_ignored_link_with_a_secrets_name_still_hides_what_it_leads_to(tmp_path):
    (write(tmp_path, {".gitignore": ".env", "settings": "hush"}) / ".env").symlink_to("settings")
    assert copied(tmp_path) == {".gitignore"}


def test_exclude_serves_projects_files_mounts_and_later_additions(any_backend, tmp_path):
    for name in "project", "files", "mounted", "later":
        write(
            tmp_path / name,
            dict.fromkeys(["kept", "a.csv", "private/a", "sub/private/a", "sub/logs"], "hush"),
        )
    git(tmp_path / "project", "init")
    git(tmp_path / "project", "add", ".")
    git(tmp_path / "project", "commit", "-m", "All")
    options = {"project": tmp_path / "project", "files": tmp_path / "files", "mounts": tmp_path / "mounted"}
    with Sandbox(any_backend, exclude=["*.csv", "./private", "logs/", "index"], **options) as box:
        box.add(tmp_path / "later")
        found = box.shell("grep -rl hush .").stdout.split()
        kept = "kept", "sub/private/a", "sub/logs"
        assert set(found) == {
            f"./{top}{name}" for top in ("", "files/", "mounted/", "later/") for name in kept
        }
        assert box.shell("git status --short --untracked-files=no").observation.endswith("printed nothing.")
        assert box.shell("git log --format=%s").stdout == "All\n"


def test_an_empty_pattern_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a pattern"):
        Sandbox(files=tmp_path, exclude="")


def test_settings_that_hold_an_indexs_password_stay_out(tmp_path):
    write(tmp_path, dict.fromkeys(["a.py", "pip.conf", "ci/pip.ini", ".pypirc", ".npmrc"], ""))
    assert copied(tmp_path) == {"a.py"}
