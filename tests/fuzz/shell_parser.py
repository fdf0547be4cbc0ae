"""A coverage-guided fuzzer for the policy. It only checks commands, and never runs one.

pip install atheris; python tests/fuzz/shell_parser.py -max_total_time=120 -timeout=2
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sandbox.policy"]):
    import sandbox.policy.judge  # noqa: F401
    from sandbox.policy import Policy

TESTS = Path(__file__).parents[1]
STRICT, LOOSE = Policy(), Policy(also=["git", "sed *"], ask=["rm", "git push"], writes=True)
SHAPES = set()


def check(data):
    command = data.decode(errors="surrogateescape")
    strict, loose = STRICT.check(command), LOOSE.check(command)
    for verdict in strict, loose, STRICT.check_argv(command.split(" ")):
        assert bool(verdict.script) == (verdict.allowed or verdict.needs_approval)
        assert verdict.allowed != bool(verdict.reason) and verdict.reason.isprintable()
    assert loose.script or not strict.allowed
    if not strict.allowed:
        return
    assert "\0" not in strict.script
    # A script of plain words is itself allowed, unless it has outgrown the limit.
    if not re.search(r"[$=]|__check|<\(|bash -p", strict.script) and len(strict.script) < 5000:
        again = STRICT.check(strict.script)
        assert again.allowed, (strict.script, again.reason)
    elif (shape := re.sub(r"'[^']*'|\w+", "", strict.script)) not in SHAPES:
        SHAPES.add(shape)  # -n only parses
        parsed = subprocess.run(["bash", "-n"], input=strict.script.encode(), capture_output=True)
        assert not parsed.returncode, (command, strict.script, parsed.stderr)


def seeds():
    sys.path += [str(TESTS), str(TESTS / "policy")]
    from test_verdicts import ALLOWED, REFUSED, SHARED

    return [*ALLOWED, *(command for _, command in REFUSED), *(case["command"] for case in SHARED)]


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp(prefix="shell-corpus-"))
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed.encode(errors="replace"))
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", str(corpus)], check)
    atheris.Fuzz()
