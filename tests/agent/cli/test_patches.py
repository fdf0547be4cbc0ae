"""What `/export NAME.patch` writes is applied by the host's own git, and gives the sandbox's files."""

import os
import random
import shutil
from pathlib import Path

import pytest
from made_up import git, write

LINES = "".join(f"line {number}\n" for number in range(30))
NOISE = random.Random(0).randbytes(3000) + b"\0"
FILES = {
    "a.txt": LINES,
    "old name.txt": LINES.upper(),
    "gone.txt": "bye\n",
    "empty": "",
    "dos.txt": "one\r\ntwo\r\n",
    "预算.txt": "一\n二",
    "gbk.txt": "一\n".encode("gbk"),
    "logo.bin": NOISE,
    "run.sh": "true\n",
    "swap": "a file\n",
    "was a folder/in": "in a folder\n",
}
EDITS = """
import os
def put(name, data):
    os.makedirs(os.path.dirname(name) or '.', exist_ok=True)
    with open(name, 'ab') as file: file.write(data)
put('a.txt', b'more\\n'); put('dos.txt', b'three\\r\\n'); put('new dos.txt', b'x\\r\\n'); put('logo.bin', b'\\0!')
put('预算.txt', '三'.encode()); put('gbk.txt', '二\\n'.encode('gbk')); put('新/"文件".py', b''); put('tool', b'#!/bin/sh\\n')
os.rename('old name.txt', '新/名字.txt'); put('新/名字.txt', b'END\\n')
for name in 'gone.txt', 'empty', 'swap': os.remove(name)
os.remove('was a folder/in'); os.rmdir('was a folder'); put('was a folder', b'now a file')
put('swap/inner', b'-- a\\nFrom here\\n'); os.chmod('tool', 0o755); os.chmod('run.sh', 0o755)
"""
MESSAGE = "修正 the sum\n\nFrom: Eve <e@x>\n---\ndiff --git a/evil b/evil\nnew file mode 100644\n--- /dev/null\n+++ b/evil\n@@ -0,0 +1 @@\n+x\n"


@pytest.fixture
def chat(sandcell, model, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def run(*lines, flags=("--project", "repo"), **options):
        ended = sandcell("chat", "--no-save", *flags, stdin="\n".join(lines).encode(), **options)
        assert ended.status == 0, ended.out + ended.err
        return ended

    return run


def python(source):
    return f"/python exec({source!r})"


def repository(files):
    git(folder := write(Path("repo"), files), "init")
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-m", "first")
    return folder


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o100) for path in files}


def expected(folder, source):
    """Makes the same edits in a copy on the host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shutil.copytree(folder, "expected"))
        exec(source, {})
    return tree("expected")


def applied(folder, command):
    copy = shutil.copytree(folder, f"by-{command}")
    git(copy, "status")  # a copy's index is stale
    git(copy, command, os.path.abspath("work.patch"))
    return tree(copy)


def test_commits_and_uncommitted_work_of_every_kind_come_home(chat):
    folder = repository(FILES | {".env": "KEY=1\n", ".gitignore": "*.log\n"})
    write(folder, {".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (folder / ".git/hooks/pre-commit").chmod(0o755)
    git(folder, "branch", "mine", git(folder, "commit-tree", "-m", "mine", "HEAD^{tree}").strip())
    git(folder, "pack-refs", "--all")
    later = "\nput('a.txt', b'last\\n'); put('late.bin', b'\\0')"
    run = chat(
        python(
            f"{EDITS}open('/tmp/m' if os.path.isdir('/workspace') else '../tmp/m', 'w').write({MESSAGE!r})"
        ),
        '/shell git add -A && git commit -q -F "$TMPDIR/m"',
        python("put('a.txt', b'again\\n'); put('debug.log', b'x')"),
        "/shell git commit -qam Second",
        python("put('a.txt', b'set aside\\n')"),
        "/shell git checkout -qb side && git commit -qam Aside && git checkout -q -",
        python("put('a.txt', b'stashed\\n')"),
        "/shell git stash -q",
        python(later),
        "/diff",
        "/export work.patch",
    )
    assert "renamed: old name.txt -> 新/名字.txt\n@@" in run.out and "deleted: old name" not in run.out
    assert "with 3 commits" in run.out and "git am" in run.out
    assert 'which git ignores: "debug.log"' in run.err and 'the work in "side", "stash";' in run.err
    assert "links out): .env\n" in run.err  # and not git's configuration, for which it gets another
    wanted = expected(folder, f"{EDITS}put('a.txt', b'again\\n'){later}")
    assert applied(folder, "am") == wanted and applied(folder, "apply") == wanted
    log = git("by-am", "log", "--format=%an: %s").splitlines()
    assert log[1:] == ["Sandcell: Second", "Sandcell: 修正 the sum", "a: first"]
    assert not git("by-am", "status", "--short") and not list(Path("sandcell-output").rglob(".git"))


def test_what_was_uncommitted_when_shared_is_not_sent_back(chat):
    folder = write(
        repository(FILES | {".env": "KEY=1"}), {"a.txt": f"mine\n{LINES}", "notes.txt": "untracked\n"}
    )
    edit = "with open('a.txt', 'a') as file: file.write('theirs\\n')"
    commit = "git add -A && git commit -qm step"
    clutter = "mkdir __pycache__; touch __pycache__/a.pyc; ln -s a.txt link"
    work = f"/shell {clutter}; {commit}; git mv a.txt b.txt; {commit}"
    flags = "--project", "repo", "--shell", "all", "--exclude", "logo.bin"
    run = chat(python(edit), work, "/export work.patch", flags=flags)
    assert "git apply" in run.out and 'new links: "link"' in run.err
    assert not any(name in Path("work.patch").read_text() for name in ("logo.bin", ".env", "a.pyc"))
    assert applied(folder, "apply") == expected(folder, f"{edit}\nimport os; os.rename('a.txt', 'b.txt')")


@pytest.mark.parametrize("within_a_repository", [False, True])
def test_a_folder_that_was_no_repository(chat, within_a_repository):
    write(Path("repo/part"), FILES)
    if within_a_repository:
        repository({})
    top = Path("repo" if within_a_repository else "repo/part")
    flags = "-f", "repo/part", "--shell", "all"
    begin = "/shell cd part && git init -q && git add -A && git commit -qm start"
    chat(begin, python(f"import os; os.chdir('part'){EDITS}"), "/export work.patch", flags=flags)
    wanted = expected("repo/part", EDITS)
    git(top, "apply", os.path.abspath("work.patch"))
    assert tree("repo/part") == wanted


def test_line_ends_that_git_converts_and_a_file_that_the_host_has_changed_since(chat, monkeypatch):
    from sandbox.agent.cli.patches import series

    folder = repository({".gitattributes": "* text=auto eol=crlf\r\n", "a.txt": LINES.replace("\n", "\r\n")})
    export = series.export_patch

    def edit_and_export(*arguments):
        write(folder, {"a.txt": b"mine\r\n" + (folder / "a.txt").read_bytes()})
        git(folder, "commit", "-am", "mine")
        return export(*arguments)

    monkeypatch.setattr(series, "export_patch", edit_and_export)
    edit = "with open('a.txt', 'ab') as file: file.write(b'theirs\\r\\n')"
    chat(python(edit), "/shell git commit -qam theirs", "/export work.patch")
    wanted = expected(folder, edit)
    assert applied(folder, "am") == wanted and applied(folder, "apply") == wanted


def test_no_patch_is_written_for_nothing_or_over_a_file(sandcell, model):
    write(Path(), {"repo/a.txt": "a", "mine.patch": "mine"})
    lines = "/export work.patch", python("open('a.txt', 'w').close()"), "/export mine.patch"
    run = sandcell("chat", "--no-save", "--project", "repo", stdin="\n".join(lines).encode())
    assert "nothing has changed" in run.err and run.err.count("error:") == 2
    assert Path("mine.patch").read_text() == "mine" and not Path("work.patch").exists()
