from pathlib import Path

import pytest

from sandbox import SandboxError
from sandbox.agent import PythonTool, SandboxMiddleware
from sandbox.agent.sessions.lease import Lease


def test_a_lease_closes_its_own_sandbox_and_no_other(backend):
    with Lease(backend=backend) as own:
        with Lease(own) as borrowed:
            assert borrowed is own
        assert not own.closed
    assert own.closed


def test_a_closed_lease_starts_nothing(any_backend):
    (lease := Lease(backend=any_backend)).close()
    with pytest.raises(SandboxError, match="closed"):
        lease.open()


def test_files_given_as_an_iterator_reach_every_conversation(any_backend):
    Path("a.csv").touch()
    sandboxes = SandboxMiddleware(backend=any_backend, files=Path().glob("*.csv"))
    assert [list(sandboxes.sandbox_for(thread).list_files()) for thread in "ab"] == [["a.csv"]] * 2
    sandboxes.close()


def test_a_plain_tool_takes_a_sandboxs_options_and_drops_none(any_backend):
    with PythonTool(backend=any_backend) as tool:
        assert tool.invoke("1") == "1" and tool.sandbox.backend == any_backend
    assert tool.sandbox.closed
    with pytest.raises(TypeError, match="limts"):
        PythonTool(limts=None)
