"""git says of a shared repository what it says on the host, and nothing else of the host's comes along."""

import os
import subprocess
from pathlib import Path

import pytest
from support import need_programs

from sandbox import Limits, Policy, Sandbox
from sandbox.agent.cli.changes import changes
from sandbox.host import sharing

# `lfs` makes pointers as Git LFS does, and `rot` stands for any other filter.
USERS_SETTINGS = r"""
[user]
    name = a
    email = a@localhost
[protocol "file"]
    allow = always
[core]
    excludesfile = ~/patterns
[includeIf "gitdir:windows/"]
    path = ~/for-windows
[filter "lfs"]
    clean = "t=$(mktemp); cat >$t; printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:%%s\\nsize %%s\\n' $(sha256sum <$t | head -c 64) $(wc -c <$t); rm $t"
[filter "rot"]
    clean = tr a-z n-za-m
[http]
    extraheader = Authorization: hunter2
"""
MAKE = r"""
echo '*.swp' > ~/patterns; printf '[core]\nautocrlf = true\n' > ~/for-windows
new() { git init -q "${@:2}" $1; cd $1; echo one > a.txt; echo x > 预算.txt; }
commit() { git add -A; git commit -qm all; git config remote.origin.url https://a:hunter2@localhost/a; }
(new plain; commit)
mkdir all; cd all
(new links; mkdir -p pkg/bin .bin; echo hi > pkg/bin/cli; echo K=1 | tee .npmrc values
 ln -s ../pkg/bin/cli .bin/cli; ln -s pkg folder; ln -s folder/bin/../bin/cli chain; ln -s nothing/yet dangling
 ln -s "$PWD/a.txt" absolute; ln -s ../../plain/a.txt out; ln -s values .env; commit; touch a.swp
 git worktree add -q ../inside; cp .git/config .git/config.bak)
git clone -q ../plain windows; grep -q $'\r' windows/a.txt
(new modes; commit; git config core.filemode false; chmod +x a.txt)
(new large; printf '*.bin filter=lfs\n*.rot filter=rot\n' > .gitattributes
 echo data | tee "it's big.bin" touched.bin a.rot; commit; touch -d yesterday touched.bin)
(new wide --object-format=sha256; commit)
(new sparse; mkdir in out; touch in/a out/a; commit; git sparse-checkout set in)
git clone -q --bare ../plain bare.git; git -C bare.git config http.extraheader hunter2
cd ..
(new outer; git submodule -q add ../plain inner; commit; git -C inner config http.extraheader hunter2
 echo hunter2 | tee .git/hooks/post-commit .git/modules/inner/NOTES
 git worktree add -q ../tree; cd ../tree; git submodule -q update --init)
(git clone -q --bare plain hub; cd hub; git worktree add -q one; git worktree add -q two
 echo hunter2 | tee notes.txt two/private.txt)
"""
REPOSITORIES = (
    "all/links all/inside all/windows all/modes all/large all/wide all/sparse tree tree/inner inner one"
)


def on_host(script, folder):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    need_programs("git")
    home = tmp_path_factory.mktemp("home")
    (home / ".gitconfig").write_text(USERS_SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        patch.setenv("HOME", str(home))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        on_host(MAKE, home)
        yield home


def shared(home):
    return [home / "all", home / "tree", home / "outer/inner", home / "hub/one"]


def assert_all_are_clean(box):
    result = box.shell(f"for r in {REPOSITORIES}; do git -C $r status -s; git -C $r ls-files '预*'; done")
    assert (result.stdout, result.stderr) == ("预算.txt\n" * len(REPOSITORIES.split()), "")


@pytest.mark.parametrize("how", ["files", "mounts"])
def test_clean_repositories_look_clean(backend, home, how):
    with Sandbox(backend, **{how: shared(home)}) as box:
        assert_all_are_clean(box)
        result = box.shell(
            "git -C all/large diff HEAD; git -C tree log --format=%s; cat all/links/{.bin/cli,chain}"
        )
        assert (result.stdout, result.stderr) == ("all\nhi\nhi\n", "")
        assert box.shell("grep -rls hunter2 .").stdout == ""


@pytest.mark.parametrize("how", ["files", "mounts"])
def test_they_look_clean_to_a_git_with_no_rule(any_backend, home, how):
    with Sandbox(any_backend, policy=Policy(allow=["*"]), **{how: shared(home)}) as box:
        assert_all_are_clean(box)
        if how == "files":
            commit = "cd tree; echo two >> a.txt; git -c user.name=a -c user.email=a commit -qam next"
            assert box.shell(f"{commit}; git show --format=%s --name-only").stdout == "next\n\na.txt\n"


def test_a_change_still_shows(any_backend, home):
    with Sandbox(any_backend, files=shared(home)) as box:
        for name in "it's big.bin", "a.rot":
            box.write_file(f"all/large/{name}", "DATA\n")
        box.write_file("all/large/a.txt", "ONE\n")
        box.write_file("all/windows/a.txt", "two\r\n")
        assert box.shell("git -C all/large diff --name-only").stdout == "a.rot\na.txt\nit's big.bin\n"
        assert box.shell("git -C all/windows status -s").stdout == " M a.txt\n"


def test_a_mounted_worktrees_history_is_no_change_to_apply(any_backend, home):
    with Sandbox(any_backend, mounts=home / "tree") as box:
        assert ".git:tree/HEAD" in box.list_files()
        assert changes(box, [], ["tree"]) == [] and box.withheld == []


def test_links_stay_links_if_they_lead_to_something_shared(home):
    def targets(*paths):
        items = sharing.plan_copy([home / path for path in paths], 100).items
        return {item.name.removeprefix("links/"): item.target for item in items if item.target}

    kept = {".bin/cli": "../pkg/bin/cli", "folder": "pkg", "chain": "folder/bin/../bin/cli"}
    kept |= {"dangling": "nothing/yet", "absolute": "a.txt"}
    assert targets("all/links") == kept
    assert targets("all/links", "plain") == kept | {"out": "../plain/a.txt"}


def test_sharing_again_keeps_a_dangling_link_and_follows_no_new_one(any_backend, tmp_path):
    on_host("mkdir -p a/in out; echo hunter2 > out/f; touch a/f a/in/f; ln -s nothing a/dangling", tmp_path)
    with Sandbox(any_backend, files=tmp_path / "a") as box:
        on_host("rm -r f in; ln -s ../out/f f; ln -s ../out in", tmp_path / "a")
        box.core.connection.clear()
        assert box.shell("ls a; grep -r hunter2 a").stdout == "dangling\n"


def test_a_history_that_does_not_fit_stays_out_and_is_named(any_backend, home, tmp_path):
    on_host("git init -q a; cd a; head -c 2M /dev/urandom > big; git add big; git commit -qm a", tmp_path)
    on_host(
        "git rm -q big; touch small; git add small; git commit -qm b; git worktree add -q ../b",
        tmp_path / "a",
    )
    with Sandbox(any_backend, files=tmp_path / "b", limits=Limits(disk_mb=1)) as box:
        assert (list(box.list_files()), box.withheld) == (["b/small"], ["b/.git"])


@pytest.mark.parametrize(
    "script",
    [
        "echo gitdir: ~/plain/.git > .git",
        "echo gitdir: ~/outer/.git/worktrees/tree > .git",
        "echo gitdir: ~/outer/.git/modules/inner > .git",
        "mkdir ../own; echo gitdir: ../own > .git; echo $PWD/.git > ../own/gitdir; cp ~/plain/.git/HEAD ../own; echo ~/plain/.git > ../own/commondir",
        "git init -q; git config core.excludesfile ~/.gitconfig; git config core.attributesfile ~/.gitconfig",
        "git init -q; ln -s ~/.gitconfig ignore; git config core.excludesfile ignore",
        "git init -q; ln -s ~/plain/.git/config .gitattributes; git config core.autocrlf hunter2",
        "git init -q; git config include.path ~/plain/.git/config; git config core.fsmonitor 'touch ~/ran'",
    ],
)
def test_a_strangers_repository_brings_nothing_else_along(home, tmp_path, script):
    (folder := tmp_path / "theirs").mkdir()
    on_host(script, folder)
    items = sharing.plan_copy([folder], 100).items
    assert all(item.source.startswith(str(folder)) for item in items)
    assert not any(b"hunter2" in content for item in items for content in item.made.values())
    for mount in sharing.plan_mounts([folder])[1:]:
        assert mount.name == "theirs/.git/config" and "hunter2" not in Path(mount.source).read_text()
    assert not (home / "ran").exists()
