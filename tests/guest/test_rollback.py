"""The state machine alone, and its diagram."""

import re
from pathlib import Path

from sandbox.guest.supervisor.rollback import TRANSITIONS, Phase, Rollback, Step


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
    assert (rollback.phase, rollback.accepted) == (Phase.READY, 12)


def test_the_journal_holds_what_was_committed_since_the_accepted_standby():
    (rollback := after_a_snippet()).commit()
    for code in ("a", "b", "refused"):
        rollback.run()
        rollback.finish(replayable=code)
        assert code == "refused" or not rollback.commit()
    assert (rollback.roll_back(), rollback.journal) == (11, ["a", "b"])
    rollback.saved(12, fragile=False)
    assert rollback.journal == []


def test_steps_out_of_turn_change_nothing():
    rollback = after_a_snippet()
    rollback.commit()
    rollback.saved(99, fragile=False)
    assert not rollback.finish() and not rollback.commit()
    assert (rollback.phase, rollback.accepted) == (Phase.READY, 11)


def test_the_manuals_diagram_is_the_table():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    drawn = {(Phase[a], Step[step]): Phase[b] for a, b, step in re.findall(r"(\w+) --> (\w+): (\w+)", page)}
    assert drawn == {
        key: phase for key, phase in TRANSITIONS.items() if key[1] not in (Step.ROLL_BACK, Step.REWIND)
    }
