"""After a save and a load, code gives what it gives in the live session, or the difference is named.

Each line of cases/restored.jsonl is a state: after `setup`, its `probe` runs in the session that was saved and in a
restored one. A state with `named` cannot come back, and those words must be among what the load reports.

The ordinary run saves most states together. With SANDCELL_TEST_EVERY_STATE=1, each is also saved alone on every backend.
"""

import ast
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
    "sqlite_function", "state_that_must_drop", "thread", "weak_proxy",
}  # fmt: skip
ALONE = sorted(name for name, case in STATES.items() if case.get("alone") or name in NAMED)
LIMITS = Limits(timeout=150, output_chars=100_000)
IS_THOROUGH = bool(os.environ.get("SANDCELL_TEST_EVERY_STATE"))


def run(box, code):
    result = box.python(code)
    assert result.ok, f"{code}\n{result.observation}"
    return result.value, result.stdout


def has_its_library(case, backend):
    return "needs" not in case or backend != "docker"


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


@pytest.mark.parametrize("name", STATES if IS_THOROUGH else ["own_module"])
@pytest.mark.parametrize("where", NAMES)
def test_a_state_alone(where, name):
    if not has_its_library(STATES[name], where):
        pytest.skip("the image lacks its library")
    check_alone(need(where), STATES[name])


@pytest.mark.parametrize("where", NAMES if IS_THOROUGH else ["restricted", "docker"])
def test_states_together(where):
    """Each state's variables are put aside after its setup, and are brought out again for its probe."""
    cases = {
        name: case for name, case in STATES.items() if name not in ALONE and has_its_library(case, where)
    }
    aside = "{n: globals().pop(n) for n in list(globals()) if not n.startswith(('state_', '__'))}"
    with Sandbox(need(where), limits=LIMITS) as live, Sandbox(where, limits=LIMITS) as later:
        run(live, "\n".join(f"{case['setup']}\nstate_{name} = {aside}" for name, case in cases.items()))
        state = live.save_to(blocks := Memory())
        assert (restore(later, state, blocks).missing, list(state.left_out)) == ({}, [])
        probes = "\n".join(printing(name, case["probe"]) for name, case in cases.items())
        expected = run(live, probes)[1].splitlines()
        assert len(expected) >= len(cases) and run(later, probes)[1].splitlines() == expected


def printing(name, probe):
    *statements, last = map(ast.unparse, ast.parse(probe).body)
    return "\n".join(
        [f"globals().update(globals().pop('state_{name}'))", *statements, f"print({name!r}, repr({last}))"]
    )
