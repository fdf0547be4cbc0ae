"""The state machine alone, and its diagram."""

import re
from pathlib import Path

from sandbox.guest.supervisor.rollback import TRANSITIONS, Rollback, RollbackEvent, RollbackState


def after_a_snippet():
    rollback = Rollback()
    rollback.roll_back()
    rollback.run()
    rollback.saved(10, fragile=False)
    assert rollback.finish()
    rollback.saved(11, fragile=True)
    return rollback


def test_a_candidate_takes_over_only_once_it_is_committed():
    assert after_a_snippet().roll_back() == 10
    rollback = after_a_snippet()
    assert not rollback.fragile
    assert (rollback.commit(), rollback.fragile, rollback.roll_back()) == (10, True, 11)


def test_a_candidate_that_is_made_again_replaces_the_first():
    rollback = after_a_snippet()
    rollback.save_again()
    rollback.commit()
    rollback.saved(12, fragile=False)
    assert (rollback.state, rollback.accepted) == (RollbackState.READY, 12)


def test_a_standby_that_is_offered_again_is_not_let_go():
    (rollback := after_a_snippet()).commit()
    rollback.run()
    rollback.finish()
    rollback.saved(11, fragile=True)
    assert not rollback.commit()
    assert (rollback.state, rollback.roll_back()) == (RollbackState.READY, 11)


def test_events_out_of_turn_change_nothing():
    rollback = after_a_snippet()
    rollback.commit()
    rollback.saved(99, fragile=False)
    assert not rollback.finish() and not rollback.commit()
    assert (rollback.state, rollback.accepted) == (RollbackState.READY, 11)


def test_the_manuals_diagram_is_the_table():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    drawn = {
        (RollbackState[a], RollbackEvent[event]): RollbackState[b]
        for a, b, event in re.findall(r"(\w+) --> (\w+): (\w+)", page)
    }
    assert drawn == {
        key: state
        for key, state in TRANSITIONS.items()
        if key[1] not in (RollbackEvent.ROLL_BACK, RollbackEvent.REWIND)
    }
