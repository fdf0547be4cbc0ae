"""After a save and a load, code gives what it gives in the live session, or the difference is named.

Each line of cases/restored.jsonl is a state: after `setup`, its `probe` runs in the session that was saved and in a
restored one. A state with `named` cannot come back, and those words must be among what the load reports.

The ordinary run saves most states together. With SANDCELL_TEST_EVERY_STATE=1, each is also saved alone on every backend.
"""

import json
import os

import pytest
from sessions_sample import Memory, restore
from support import CASES, need

from sandbox import Limits, Sandbox
from sandbox.backends import NAMES
from sandbox.host import saved

STATES = {case["id"]: case for case in map(json.loads, (CASES / "restored.jsonl").read_text().splitlines())}
NAMED = {
    "asyncio_task", "bare_descriptor", "chunks_of_a_csv", "generator", "gzip_writer", "hash", "shared_value",
    "sqlite_function", "state_that_must_drop", "thread",
}  # fmt: skip
ALONE = sorted(name for name, case in STATES.items() if case.get("alone") or name in NAMED)
# The code of these is a library's closure, or is generated, so it has no text that another Python could compile.
ONE_PYTHON_ONLY = {"library_decorators", "temporary_objects"}
LIMITS = Limits(timeout=120)


def run(box, code):
    result = box.python(code)
    assert result.ok, f"{code}\n{result.observation}"
    return result.value, result.stdout


def has_its_library(case, *backends):
    return "needs" not in case or "docker" not in backends


def check_alone(backend, case):
    with Sandbox(backend, limits=LIMITS) as live, Sandbox(backend, limits=LIMITS) as later:
        run(live, case["setup"])
        state = live.save_to(blocks := Memory())
        restored = restore(later, state, blocks)
        expected = run(live, case["probe"])
        if "named" in case:
            assert any(case["named"] in each for each in [*restored.missing, *restored.left_out]), restored
            assert not saved.is_exact(state)
        else:
            assert saved.is_exact(state) and not restored.missing, (state.left_out, restored)
            assert run(later, case["probe"]) == expected


def test_there_are_enough_states_and_only_the_listed_ones_are_named():
    assert len(STATES) - len(NAMED) >= 100
    assert {name for name, case in STATES.items() if "named" in case} == NAMED


@pytest.mark.parametrize("name", ALONE)
def test_a_state_that_must_be_alone(any_backend, name):
    check_alone(any_backend, STATES[name])


@pytest.mark.parametrize("name", STATES if os.environ.get("SANDCELL_TEST_EVERY_STATE") else ["own_module"])
@pytest.mark.parametrize("where", NAMES)
def test_a_state_alone(where, name):
    if not has_its_library(STATES[name], where):
        pytest.skip("the image lacks its library")
    check_alone(need(where), STATES[name])


@pytest.mark.parametrize(
    ("first", "second"), [("restricted", "restricted"), ("docker", "docker"), ("bubblewrap", "bubblewrap")]
)
def test_states_together(first, second):
    """Each state's variables are put aside after its setup, and are brought out again for its probe."""
    cases = {
        name: case
        for name, case in STATES.items()
        if name not in ALONE and has_its_library(case, first, second)
    }
    with Sandbox(need(first), limits=LIMITS) as live, Sandbox(need(second), limits=LIMITS) as later:
        for name, case in cases.items():
            run(live, case["setup"])
            run(
                live,
                f"state_{name} = {{n: globals().pop(n) for n in list(globals()) if not n.startswith(('state_', '__'))}}",
            )
        state = live.save_to(blocks := Memory())
        restored = restore(later, state, blocks)
        assert (restored.missing, list(state.left_out)) == ({}, [])
        differences = {}
        for name, case in cases.items():
            probe = f"globals().update(state_{name}); del state_{name}\n{case['probe']}"
            expected, result = run(live, probe), later.python(probe)
            if (result.value, result.stdout) != expected:
                differences[name] = expected, result.observation
        assert not differences
