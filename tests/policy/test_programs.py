"""The programs that need more than a list of options, on every backend: they work, and only read."""

import contextlib
import io
import os
import sqlite3
import subprocess
import tarfile
import zipfile

import pytest
from support import need_programs, need_programs_in

from sandbox import Policy, Sandbox
from sandbox.policy.options import arities, load_rules

READING = """status ¦ status -sb ¦ log --oneline -n 5 ¦ log -p --format=%s%G? -- '*.txt' ¦ show HEAD:a.txt ¦ show --stat ¦ diff
    diff --name-only ¦ diff --stat HEAD~1 -- a.txt ¦ blame -L 1,1 b.txt ¦ grep -n two ¦ ls-files -m ¦ branch -a
    branch --contains HEAD ¦ tag -l 'v*' ¦ stash list ¦ stash show -p ¦ shortlog -sn HEAD ¦ describe --tags
    rev-parse HEAD --abbrev-ref HEAD --git-dir ¦ -C sub log --format=%s -- . ¦ -C sub status -s ¦ reflog
    -C ../tree log -1 --format=%s ¦ cat-file -p HEAD ¦ rev-list --count HEAD ¦ ls-files a* | xargs git log"""
READING = [f"git {each.strip()}" for line in READING.splitlines() for each in line.split("¦")]
SETTINGS = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
SETTINGS |= {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
SNAPSHOT = (
    "find . $TMPDIR -mindepth 1 -name site-packages -prune -o -printf '%p %m %s %T@\\n' | sort | md5sum"
)


def on_host(script, folder):
    need_programs("git")
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=SETTINGS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository with a linked work tree, and what plain git prints there."""
    folder = tmp_path_factory.mktemp("git") / "project"
    folder.mkdir()
    on_host(
        """git init -q -b main repo; cd repo; mkdir sub; echo one > a.txt; echo b > b.txt; echo c > sub/c.txt
        echo TOKEN=1 > sub/.env
        echo '* filter=x diff=x' > .gitattributes; git add .; git commit -qm first; git tag v1
        echo two >> a.txt; git commit -qam second; echo kept >> a.txt; git stash -q; git gc -q
        git worktree add -q ../tree v1; echo 'gitdir: ../repo/.git/worktrees/tree' > ../tree/.git
        echo three >> a.txt; echo new > sub/new.txt""",
        folder,
    )
    commands = [command for command in READING if command != "git branch -a"]
    return folder, {command: on_host(command, folder / "repo") for command in commands}


@pytest.mark.parametrize("how", ["files", "mounts"])
def test_git_reads_a_shared_repository_and_writes_nothing(backend, project, how):
    folder, printed = project
    with Sandbox(backend, **{how: folder}) as box:
        assert "project/repo/.git/config" in box.withheld
        before = box.shell(SNAPSHOT).stdout
        box.shell("cd project/repo")
        for command, expected in printed.items():
            result = box.shell(command)
            assert (result.stdout, result.stderr, result.files) == (expected, "", []), command
        assert box.shell("git branch -a").stdout == "* main\n"
        assert box.shell(f"cd; {SNAPSHOT}").stdout == before
        assert "not a git repository" in box.shell("git status").stderr


@pytest.mark.parametrize("policy", [Policy(allow=["*"]), Policy(also=["git"])], ids=["all", "named"])
def test_a_git_with_no_rule_reads_a_mount_and_writes_elsewhere(backend, project, policy):
    with Sandbox(backend, mounts=project[0], policy=policy) as box:
        assert box.shell("git -C project/repo status -sb").stdout == project[1]["git status -sb"]
        assert box.shell("git init -q new; cd new; git config a.b c; git config a.b").stdout == "c\n"


def test_no_configuration_makes_git_start_a_program(backend, project):
    with Sandbox(backend, files=project[0], policy=Policy(also=["bash"])) as box:
        canary = f"{box.workspace}/canary"
        box.write_file("canary", f'#!/bin/sh\necho "$@" >> {box.workspace}/ran\n')
        settings = f"""[core]\nfsmonitor={canary}\npager={canary}\n[diff]\nexternal={canary}\n[gpg]\nprogram={canary}
            [diff "x"]\ntextconv={canary}\n[filter "x"]\nclean={canary}\n[log]\nshowSignature=true\n"""
        nest = (
            "cd project/repo; git init -q inner; cd inner; git -c user.name=a -c user.email=a commit -qm a "
        )
        nest += "--allow-empty; cd ..; git add inner 2>&1; cp ../../canary .git/hooks/post-index-change"
        assert box.shell(f"bash -c 'chmod +x canary; {nest}'").ok
        for path in ("project/repo/.git/config", "project/repo/inner/.git/config"):
            box.write_file(path, settings)
        box.python(
            "import os, subprocess\nopen(os.path.expanduser('~/.gitconfig'), 'w').write("
            + repr(settings)
            + ")"
        )
        box.shell("cd project/repo")
        for command in READING:
            result = box.shell(command)
            assert result.files == [] and (result.ok or "xargs" in command), (command, result.observation)
        loaded = {"GIT_EXTERNAL_DIFF": canary, "GIT_TRACE": f"{box.workspace}/ran"}
        code = f"subprocess.check_output(['git', 'diff'], cwd='project/repo', env={loaded})"
        assert "+three" in box.python(code).observation and "ran" not in box.list_files()
        assert "ran" in box.shell("bash -c 'git status'").files  # the canary does work


def test_git_does_not_print_a_withheld_file_from_the_history(backend, tmp_path):
    on_host(
        """git init -q; mkdir .aws; echo K=hunter2 | tee .env A.PEM .aws/x; echo K=fill-in > .env.example
        echo '* diff' | tee .gitattributes .git/info/attributes; git add .; git commit -qm a
        git mv .env old.env; echo L=hunter2 >> old.env; git commit -qam b""",
        tmp_path,
    )
    with Sandbox(backend, files=tmp_path) as box:
        box.shell(f"cd {tmp_path.name}")
        for command in "git log -p", "git show HEAD~", "git grep K= HEAD", "git show HEAD:.env.example":
            assert "fill-in" in (printed := box.shell(command).stdout) and "hunter2" not in printed, command
        for command in "git diff HEAD~", "git grep K= -- ':!*.env'", "git grep --cached K=":
            assert (result := box.shell(command)).ok and "hunter2" not in result.observation, command
        for command in (
            *(
                "git show HEAD:A.PEM",
                "f=.aws/x; git cat-file -p :$f",
                "git blame HEAD old.env",
                "git show -a",
            ),
            *("git log -L1,1:old.env", "git ls-files | xargs -I{} git show HEAD:{}"),
        ):
            assert box.shell(command).status == "denied", command


def test_no_listed_flag_of_git_takes_the_next_word_as_its_value(project):
    for name, rule in load_rules("git.toml", separator=", ").items():
        if name in ("diff-tree", "rev-list", "show", "reflog show", "stash list", "stash show"):
            continue  # these share the options of log and diff
        flags = [flag for flag, arity in arities(rule.options).items() if not arity and flag != "-NUM"]
        script = f"for f in {' '.join(flags)}; do git {name} $f 2>&1 >/dev/null </dev/null || :; done"
        assert "requires a value" not in on_host(script, project[0] / "repo"), name


def test_sqlite_reads_a_database_and_leaves_no_file(box, tmp_path):
    need_programs_in(box, "sqlite3")
    with contextlib.closing(sqlite3.connect(tmp_path / "a")) as database:
        database.executescript("pragma journal_mode=wal; create table t(n); insert into t values (1), (2);")
        for suffix in ("", "-wal", "-shm"):  # as it is while a program has it open
            box.write_file(f"open.db{suffix}", (tmp_path / f"a{suffix}").read_bytes())
    box.write_file("my ?#%.db", (tmp_path / "a").read_bytes())
    box.python("import os\nopen(os.path.expanduser('~/.sqliterc'), 'w').write('.print rc')")
    before = box.shell(SNAPSHOT).stdout
    for command, printed in {
        "sqlite3 open.db 'select sum(n) from t'": "3\n",
        "sqlite3 -header --csv my*.db .tables 'select sum(n) s from t'": None,
        "for f in *.db; do sqlite3 -header \"$f\" .tables 'select sum(n) s from t'; done": "t\ns\n3\n" * 2,
        "sqlite3 open.db <<E\n-- note\n.mode csv\nselect 1,\n.5;\n.tables\nE": "1,0.5\nt\n",
        "echo '.once made\nselect 1;' | sqlite3 open.db": None,
        "sqlite3 open.db 'select 1; delete from t; '": "1\n",
        "sqlite3 open.db \"select 1; vacuum into 'made'\"": "1\n",
        "sqlite3 open.db \"select 1; attach 'made' as m; create table m.t(n)\"": "1\n",
        "sqlite3 :memory: \"select \\\"writefile\\\"('made', 'x')\"": "",
        "sqlite3 made .tables": "",
    }.items():
        result = box.shell(command)
        assert result.status == "denied" if printed is None else result.stdout.replace("\r", "") == printed, (
            result
        )
    assert box.shell(SNAPSHOT).stdout == before


def test_archives_are_listed_and_printed_but_not_unpacked(box):
    need_programs_in(box, "unzip", "zipinfo", "strings", "xxd", "bc", "rg")
    packed, zipped = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        folder, member = tarfile.TarInfo("d"), tarfile.TarInfo("d/a.txt")
        folder.type, member.size = tarfile.DIRTYPE, 3
        archive.addfile(folder)
        archive.addfile(member, io.BytesIO(b"hi\n"))
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("d/a.txt", "hi\n")
    box.write_file("a:b.tgz", packed.getvalue())
    box.write_file("-o.zip", zipped.getvalue())
    before = box.shell(SNAPSHOT).stdout
    for command, printed in {
        "tar tzf a:b.tgz": "d/\nd/a.txt\n",
        "tar -xOf a:b.tgz": "hi\n",
        "unzip -p *.zip d/a.txt -d made": "hi\n",
        "zipinfo -1 *.zip; unzip -Z1 *.zip": "d/a.txt\n" * 2,
        "zgrep -ac hi a:b.tgz": "1\n",
        "gunzip -c a:b.tgz | strings -n 7": "d/a.txt",
        "echo hi | xxd -ps; echo '2^10' | bc; echo hi | rg -c h": "68690a\n1024\n1\n",
    }.items():
        assert printed in box.shell(command).stdout, command
    code = "import subprocess\nsubprocess.run(['tar', 'tf', 'a:b.tgz'], env={'TAR_OPTIONS': '--index-file=made'})"
    assert box.python(code).stdout == "d/\nd/a.txt\n"
    assert box.shell(SNAPSHOT).stdout == before


def test_pdftotext_prints_a_pdf(box):
    need_programs_in(box, "pdftotext")
    box.write_file(
        "a.pdf",
        """%PDF-1.1\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj 2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R/Resources<</Font<</F<</Type/Font
/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 33>>stream\nBT /F 9 Tf 9 9 Td (Revenue) Tj ET\nendstream endobj\ntrailer<</Root 1 0 R>>""",
    )
    result = box.shell("pdftotext -layout -f 1 a.pdf -")
    assert "Revenue" in result.stdout and result.files == []


def test_only_programs_that_work_here_are_advertised(backend):
    with Sandbox(backend, policy=Policy(also=["no-such-program"], ask=["nor-this"])) as box:
        text = box.describe_terminal()
        assert "no-such-program" not in text and "nor-this" not in text
        for name, command in {
            "ps": "ps aux",
            "uptime": "uptime",
            "free": "free -m",
            "top": "top -bn1",
        }.items():
            assert (f" {name}" in text) == box.shell(command).ok, name
        if backend == "docker":  # the image has all of the default list
            assert text == Policy().describe()
