"""Templates that a repository tracks are shared, and no real secret is."""

import os
import shutil
import subprocess

import pytest
from support import missing

from sandbox import Sandbox
from sandbox.host import repositories, sharing, tracked

BLANK, FILLED = "KEY=\n", "KEY=hunter2\n"


def git(folder, *words):
    settings = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    who = ["-c", "user.name=t", "-c", "user.email=t@localhost"]
    return subprocess.run(["git", *who, *words], cwd=folder, env=settings, check=True, capture_output=True)


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "all")


def left_out(folder):
    """What a copy withholds, which must be what a mount hides, but for links."""
    copy = [name.partition("/")[2] for name in sharing.plan_copy([folder], 100).withheld]
    hidden = sharing.plan_mounts([folder])[0].hidden
    assert sorted(name for name in copy if not (folder / name).is_symlink()) == list(hidden)
    return sorted(set(copy) - {".git/config"})


@pytest.fixture
def repo(tmp_path):
    if not shutil.which("git"):
        missing("git is not installed")
    write(repo := tmp_path / "repo", [".env.example", "应用/.env.sample"], BLANK)
    git(repo, "init")
    commit(repo)
    return repo


@pytest.mark.parametrize("how", ["files", "mounts"])
def test_a_sandbox_gets_the_tracked_template_and_no_secret(backend, repo, how):
    write(repo, [".env"], FILLED)
    commit(repo)
    write(repo, [".env.template", "应用/.env.sample"], FILLED)
    with Sandbox(backend, **{how: [repo]}) as box:
        assert box.shell("cat repo/.env.example").stdout == BLANK
        assert box.shell("grep -rs hunter2 .").stdout == ""
        names = [".env", ".env.template", ".git/config", "应用/.env.sample"]
        assert box.withheld == [f"repo/{name}" for name in names]


def test_a_clean_repository_looks_clean(repo, tmp_path):
    for item in sharing.plan_copy([repo], 100).items:
        target = tmp_path / "copy" / item.name
        target.mkdir(parents=True) if os.path.isdir(item.source) else shutil.copy(item.source, target)
    assert git(tmp_path / "copy" / "repo", "status", "--porcelain").stdout == b""


def test_only_a_templates_name_counts(repo):
    templates = ".env.local.example .env-sample .env.dist .ENV.Template example.env db.sample.env .envrc.example client_secret.example.json"
    secrets = ".env .env.example.local .env.production .envrc counterexample.env example.com.env example.key example.pem service-account-sample.json"
    write(repo, [*templates.split(), *secrets.split(), ".aws/.env.example", ".env.tpl/key"], BLANK)
    commit(repo)
    assert left_out(repo) == sorted([*secrets.split(), ".aws", ".env.tpl"])


@pytest.mark.parametrize("then", [[], ["add", "-A"], ["update-index", "--assume-unchanged", ".env.example"]])
def test_a_template_that_was_filled_in_stays_out(repo, then):
    before = (repo / ".env.example").stat()
    write(repo, [".env.example"], "K=pw\n")  # the same size and time
    os.utime(repo / ".env.example", ns=(before.st_atime_ns, before.st_mtime_ns))
    git(repo, *then or ["status"])
    assert left_out(repo) == [".env.example"]


def test_a_new_template_is_shared_once_it_is_added(tmp_path, repo):
    write(fresh := tmp_path / "fresh", [".env.dist"], BLANK)
    assert left_out(fresh) == [".env.dist"]
    git(fresh, "init")
    write(repo, [".env.dist"], BLANK)
    for folder in (fresh, repo):
        git(folder, "add", "--intent-to-add", ".env.dist")
        assert left_out(folder) == [".env.dist"]
        git(folder, "add", ".env.dist")
        assert left_out(folder) == []


def test_links_give_no_secret_a_templates_name(repo):
    write(repo, [".env", "values.txt", "keys/one", "../outside"], FILLED)
    links = {".env.dist": ".env", ".env.tpl": "../outside", ".env.local": "values.txt", ".ssh": "keys"}
    links |= {".env.tmpl": "values.txt", "alias": "keys/one"}
    harmless = {"应用/.env.example": "../.env.example", "readme": ".env.example"}
    for link, target in {**links, **harmless, ".env.test": ".env.example"}.items():
        (repo / link).symlink_to(target)
    commit(repo)
    assert left_out(repo) == sorted([*links, ".env", ".env.test", "keys", "values.txt"])


def test_subfolders_worktrees_submodules_and_other_formats(repo, tmp_path):
    git(repo, "worktree", "add", "../tree")
    git(repo, "clone", "-c", "core.autocrlf=true", ".", "../windows")
    assert (tmp_path / "windows" / ".env.example").read_bytes() == b"KEY=\r\n"
    write(outer := tmp_path / "outer", [".env.example"], BLANK)
    git(outer, "init")
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", str(repo), "inner")
    write(wide := tmp_path / "sha256", [".env.example"], BLANK)
    git(wide, "init", "--object-format=sha256")
    commit(wide)
    git(repo, "gc")
    git(repo, "update-index", "--split-index")
    for folder in (repo / "应用", tmp_path / "tree", tmp_path / "windows", outer / "inner", wide):
        assert left_out(folder) == [], folder


def test_nothing_that_a_strangers_repository_names_is_run(repo, tmp_path, monkeypatch):
    (program := tmp_path / "program").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    write(repo, [".gitattributes"], "* filter=x diff=x\n")
    write(repo, ["dulwich.py", "sitecustomize.py"], f"open('{tmp_path}/ran', 'w')")
    for key in ("core.fsmonitor", "core.pager", "filter.x.clean", "filter.x.process", "diff.x.textconv"):
        git(repo, "config", key, str(program))
    write(repo, [".env.dist"], BLANK)  # so that the index is read too
    if os.getuid() == 0:
        subprocess.run(["chown", "-R", "12345", repo], check=True)
    monkeypatch.chdir(repo)
    monkeypatch.setenv("PYTHONPATH", ".")
    assert left_out(repo) == [".env.dist"] and not (tmp_path / "ran").exists()
    subprocess.run(
        ["git", "status"], env={"PATH": os.environ["PATH"], "SUDO_UID": "12345"}, capture_output=True
    )
    assert (tmp_path / "ran").exists()  # git itself does run it


@pytest.mark.parametrize("damage", ["pipe", "garbage", "gone"])
def test_a_repository_that_cannot_be_read_shares_no_template(repo, damage, monkeypatch):
    if damage == "pipe":
        monkeypatch.setattr(tracked, "_SECONDS", 0.7)
        monkeypatch.setattr(repositories, "_SECONDS", 0.1)
        (repo / ".git/config").unlink()
        os.mkfifo(repo / ".git/config")
    elif damage == "garbage":
        write(repo, [".git/HEAD", ".git/index"], "garbage")
    else:
        shutil.rmtree(repo / ".git")
        write(repo, [".git"], "gitdir: ../nowhere")
    assert left_out(repo) == [".env.example", "应用/.env.sample"]


def test_a_secret_named_beside_its_folder_is_not_called_withheld(tmp_path, monkeypatch):
    write(tmp_path, [".env", "a.key"], FILLED)
    monkeypatch.chdir(tmp_path)
    assert sharing.plan_copy(sharing.as_paths([".", ".env"]), 100).withheld == ["a.key"]
