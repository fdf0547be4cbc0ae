"""A judged case, here so that it also runs as an ordinary user and under another build of Python."""

import pytest
from support import need

from sandbox import Pool


@pytest.mark.parametrize("local", ["bubblewrap", "restricted"])
def test_a_case_gets_its_input_and_its_verdict(local):
    with Pool(1, backend=need(local)) as pool:
        (verdict,) = pool.judge(["print(int(input()) * 2)"], [("2", "4"), ("3", "7")])
    assert [case.status for case in verdict.cases] == ["passed", "wrong_answer"]
