import pickle
import re
from pathlib import Path

import pytest

from sandbox.policy import Policy, PolicyError


def outcome(policy, command):
    verdict = policy.check(command)
    assert bool(verdict.script) == (verdict.allowed or verdict.needs_approval)
    return {(True, False): "run", (False, True): "ask", (False, False): "no"}[
        verdict.allowed, verdict.needs_approval
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"allow": ["ls", "pwd"]}, {"ls; pwd": "run", "cd a": "run", "cat a": "no", "echo": "no"}),
        ({"allow": []}, {"ls": "no", "cd a": "no"}),
        ({"allow": ["find", "xargs"]}, {"find -delete": "no", "find -exec ls {} +": "no", "xargs": "no"}),
        ({"allow": ["ls"], "writes": True}, {"ls > a": "run", "rm a": "no"}),
        (
            {"also": ["git"]},
            {"git -C . gc | head": "run", "ls | xargs git add": "no", "xargs git add --": "run"},
        ),
        ({"also": ["git log"]}, {"git log -3": "run", "git push": "no", "git lo?": "no", "git": "no"}),
        ({"also": ["sed", "rm"]}, {"sed -i p a": "no", "ls | xargs rm -f": "run"}),
        ({"also": ["sed *"]}, {"sed -i p a": "run"}),
        ({"also": ["python3"]}, {"python3 a.py": "run", "python a.py": "no"}),
        ({"also": ["python3 a.py"]}, {"python3 a.py -v": "run", "python3 b.py": "no"}),
        ({"also": ["./tool", "/usr/bin/bc"]}, {"./tool": "run", "tool": "no", "bc": "run"}),
        (
            {"ask": ["rm", "cat"]},
            {
                "ls": "run",
                "/bin/cat a": "ask",
                "find -exec rm {} +": "ask",
                "rm a; mv a b": "no",
                "rm > a": "no",
            },
        ),
        (
            {"also": ["git"], "ask": ["git push"]},
            {"git log": "run", "git push": "ask", "git -C . push": "ask", "git pus?": "ask"},
        ),
        (
            {"ask": ["git push"]},
            {"git push origin": "ask", "git gc push": "no", "git log $x": "run", "git push $x": "ask"},
        ),
        # In version 1 these programs had no rule, so an entry allows them anything.
        (
            {"allow": ["tar", "env", "git log"]},
            {"tar xf a": "run", "env A=1 b": "run", "git log --output=a": "run"},
        ),
        ({"ask": ["sqlite3"]}, {"sqlite3 a 'delete from t'": "ask"}),
        ({"allow": ["ls"]}, {"for f in *; do ls $f; done": "run", "time ls": "no", "x=$(cat a)": "no"}),
        ({"allow": ["*"]}, {"f() { rm a; }; eval f > b &": "run", "ls \0": "no"}),
        ({"also": ["python -m pytest"]}, {"python -m pytest -q tests": "run", "python -c 1": "no"}),
        (
            {"writes": True},
            {
                "mkdir a && ls >> a/b | tee c; sed -i 'w d' c; sort -o c c; uniq c d; gzip d": "run",
                "awk '{print > $1}' a; find . -delete": "run",
                "sed '1e ls' a": "no",
                "awk '{print | \"sh\"}' a": "no",
                "ls > /dev/udp/127.0.0.1/9": "no",
                "uniq *": "no",
            },
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_settings_shape_the_verdicts(settings, expected):
    assert {command: outcome(Policy(**settings), command) for command in expected} == expected


def test_the_description_is_made_from_the_policy_in_force():
    text = Policy(allow=["ls", "python"], also=["git log"], ask=["rm"]).describe()
    assert "Allowed programs: ls, python --version, git log. With a person's approval: rm." in text
    assert "mkdir" in Policy(writes=True).describe() and "mkdir" not in Policy().describe()
    assert not re.search("[{}]", Policy(writes=True).describe())


def test_a_program_that_a_policy_names_is_started_as_it_was_written():
    assert Policy(also=["sqlite3"]).check("sqlite3 a .tables").script == "sqlite3 a .tables"


def test_a_policy_survives_pickling():
    policy = Policy(allow=["ls"], ask=["rm"])
    assert pickle.loads(pickle.dumps(policy)) == policy


def test_a_file_with_a_bom_and_crlf_reads_the_same(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_bytes(b'\xef\xbb\xbfversion = 1\r\nallow = ["ls"]\r\nask = ["rm"]\r\nwrites = true\r\n')
    assert Policy.from_file(path) == Policy(allow=["ls"], ask=["rm"], writes=True)


def test_the_documented_file_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "terminal.md").read_text(encoding="utf-8")
    (tmp_path / "policy.toml").write_text(re.search("```toml\n(.*?)```", page, re.DOTALL)[1])
    policy = Policy.from_file(tmp_path / "policy.toml")
    assert [outcome(policy, line) for line in ("git log > a", "rm a", "git push")] == ["run", "ask", "no"]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b'alow = ["ls"]', "'alow'"),
        (b'[policy]\nallow = ["ls"]', "'policy'"),
        (b'allow = "ls"', "`allow`"),
        (b"also = [1]", "`also`"),
        (b'also = ["ls, pwd"]', "`also`"),
        (b'also = ["*"]', "`also`"),
        (b'allow = ["*"]\nask = ["rm"]', "cannot be enforced"),
        (b"ask = true", "`ask`"),
        (b'ask = ["rm -r"]', "`ask`"),
        (b'writes = "no"', "`writes`"),
        (b"version = 2\nnew_key = 1", "`version`"),
        (b"writes = true\nallow = [ls]", "line 2"),
        ("writes = true".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, named):
    (tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=r"policy\.toml") as error:
        Policy.from_file(tmp_path / "policy.toml")
    assert named in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PolicyError, match=r"nowhere\.toml"):
        Policy.from_file(tmp_path / "nowhere.toml")
