"""A coverage-guided fuzzer for the policy. It only checks commands, and never runs one.

pip install atheris; python tests/fuzz/shell_parser.py -max_total_time=120 -timeout=2
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sandbox.policy"]):
    import sandbox.policy.checker  # noqa: F401
    from sandbox.policy import Policy

TESTS = Path(__file__).parents[1]
STRICT, LOOSE = Policy(), Policy(also=["git", "sed *"], ask=["rm", "git push"], writes=True)


def check(data):
    command = data.decode(errors="surrogateescape")
    strict, loose = STRICT.check(command), LOOSE.check(command)
    for verdict in strict, loose, STRICT.check_argv(command.split(" ")):
        assert bool(verdict.script) == (verdict.allowed or verdict.needs_approval)
        assert verdict.allowed != bool(verdict.reason) and verdict.reason.isprintable()
    assert loose.allowed or not strict.allowed
    # A rebuilt script is itself allowed, unless it has the glob guard or has outgrown the limit.
    if strict.allowed and "set -- " not in strict.script and len(strict.script) < 5000:
        again = STRICT.check(strict.script)
        assert again.allowed, (strict.script, again.reason)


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
