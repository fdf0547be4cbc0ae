"""Drawn sequences of steps, sleeps, full disks, full stores and kills, through every front that stores a session.

The rule: a step sees all earlier steps, or all that were stored, and is then told that the rest are gone.
A long run: SANDCELL_SEQUENCES=20 SANDCELL_SEED=7 pytest tests/stateful/test_life.py
SANDCELL_TEST_BACKEND chooses the backend.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
from disks import SmallDisk
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from stateful.fronts import FRONTS, STORE_MB
from stateful.guests import containers, descendants, parents
from support import eventually

from sandbox import Store
from sandbox.guest.linux import processes
from sandbox.state import unsaved

SEQUENCES = int(os.environ.get("SANDCELL_SEQUENCES", 0))
FIRST = "import decimal, os; log = []; same = {'log': log}; open('log', 'w').close(); decimal.getcontext().prec = 5"
SHOW = "print('SEEN', same['log'], 'FILE', [*map(int, open('log'))], 'DIGITS', decimal.getcontext().prec)"
BALLAST = {"keep": "", "grow": f"ballast = os.urandom({STORE_MB + 1} << 20); ", "shrink": "ballast = None; "}


class Machine(RuleBasedStateMachine):
    def __init__(self, front, backend):
        super().__init__()
        self.backend, self.cleanup = backend, contextlib.ExitStack()
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        self.disk = self.cleanup.enter_context(SmallDisk(Path(folder, "disk")))
        self.front = FRONTS[front](backend, self.disk)
        self.is_chat = front == "chat"
        self.front.is_saved = self.is_saved
        self.front.start()
        self.cleanup.callback(self.front.close)
        self.cleanup.callback(self.disk.free)
        self.log, self.stored, self.count = [], 0, 0  # the steps; how many are known to be stored; all tries
        self.grown = {}  # for each step, whether the state after it is too large for the store
        self.is_full = self.was_killed = False
        self.heard = ""  # since the last step that ran
        self.front.run(FIRST)
        self.wait_for_the_save()

    def is_saved(self):
        """Goes by the store's own account. A later kill shows whether that was true."""
        sessions = [each for each in Store(self.front.store).conversations() if each.head_if_readable()]
        for stored in sessions:
            account, record = unsaved.read(stored.folder), json.loads(stored.read_record() or "{}")
            ids = {account.state, stored.head().state, *([record.get("state")] if self.is_chat else [])}
            if account.count or len(ids) > 1:
                return False
        return bool(sessions)

    @property
    def can_be_saved(self):
        return not self.is_full and not (self.log and self.grown[self.log[-1]])

    @rule(ballast=st.sampled_from(["keep", "keep", "keep", "grow", "shrink", "shrink"]))
    def step(self, ballast="keep"):
        self.count = number = self.count + 1
        shown = self.front.run(
            f"log.append({number}); {BALLAST[ballast]}print({number}, file=open('log', 'a')); {SHOW}"
        )
        self.heard += shown
        if not (found := re.search(r"SEEN (\[.*?\]) FILE (\[.*?\]) DIGITS (\d+)", shown)):
            is_refused = self.is_full and "error" in shown and "full" in shown
            assert is_refused or (self.was_killed and "what this call did is gone" in shown), shown
            return
        *seen, last = json.loads(found[1])
        assert (last, found[2], found[3]) == (number, found[1], "5"), shown
        if seen != self.log:
            assert self.was_killed and seen == self.log[: len(seen)] and len(seen) >= self.stored, (
                self.log,
                shown,
            )
            assert " gone" in self.heard, self.heard
        elif not self.was_killed:
            assert " gone" not in self.heard, self.heard
        self.grown[number] = ballast == "grow" or (ballast == "keep" and bool(seen) and self.grown[seen[-1]])
        self.log, self.was_killed, self.heard = [*seen, number], False, ""

    @precondition(lambda self: self.can_be_saved and not self.was_killed)
    @rule()
    def wait_for_the_save(self):
        """After any failure too, with no call to prompt it."""
        assert eventually(self.is_saved, 30)
        self.stored = len(self.log)

    @rule()
    def sleep(self):
        self.front.rest()

    @rule()
    def fill_or_free_the_disk(self):
        self.is_full = not self.is_full
        (self.disk.fill if self.is_full else self.disk.free)()

    @rule()
    def kill_the_guest(self):
        import docker

        with containers(self.backend, self.front.process.pid) as found:
            for container in found:
                with contextlib.suppress(docker.errors.APIError):  # it has ended, or not yet started
                    container.kill()
        processes.kill(pids := descendants(self.front.process.pid))
        assert eventually(lambda: not pids & set(parents()))
        self.was_killed = True

    @rule()
    def kill_the_host(self):
        self.front.kill()
        self.front.start()
        self.was_killed = True

    def finish(self):
        if self.is_full:
            self.fill_or_free_the_disk()
        self.step("shrink")
        self.step("shrink")
        assert self.log[-1] == self.count

    def teardown(self):
        with self.cleanup:
            if not sys.exception():
                self.finish()


@pytest.fixture
def chosen_backend(any_backend):
    return os.environ.get("SANDCELL_TEST_BACKEND", any_backend)


TOUR = """
    step fill_or_free_the_disk step sleep step fill_or_free_the_disk wait_for_the_save kill_the_guest step
    grow sleep step kill_the_guest step step wait_for_the_save sleep fill_or_free_the_disk step
    fill_or_free_the_disk step wait_for_the_save grow kill_the_host fill_or_free_the_disk step
"""


@pytest.mark.parametrize("front", FRONTS)
def test_a_fixed_tour_keeps_the_rule(front, chosen_backend):
    machine = Machine(front, chosen_backend)
    try:
        for name in TOUR.split():
            print(name)
            machine.step("grow") if name == "grow" else getattr(machine, name)()
    finally:
        machine.teardown()


@pytest.mark.timeout(0 if SEQUENCES else 300)
@pytest.mark.parametrize("front", FRONTS if SEQUENCES else ["named"])
def test_drawn_sequences_keep_the_rule(front, chosen_backend):
    options = settings(
        max_examples=SEQUENCES or 3,
        stateful_step_count=25,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    machine = seed(int(os.environ.get("SANDCELL_SEED", 1)))(lambda: Machine(front, chosen_backend))
    run_state_machine_as_test(machine, settings=options)
