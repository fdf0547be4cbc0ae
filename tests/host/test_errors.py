import ast
import pickle
from pathlib import Path

import pytest

import sandbox
from sandbox import Limits, Pool, Sandbox, SandboxError, errors
from sandbox.backends.remote import failures, protocol
from sandbox.server import refusals

TOP = Path(__file__).parents[2]
PUBLIC = [kind for kind in vars(errors).values() if isinstance(kind, type) and kind is not SandboxError]


def bare_uses(source):
    """Gives the lines that make, raise, choose or directly extend the base class."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=used) | ast.Raise(exc=used) | ast.Assign(value=used) | ast.Return(value=used):
                candidates = [used]
            case ast.IfExp(body=one, orelse=other):
                candidates = [one, other]
            case ast.ClassDef(bases=bases):
                candidates = bases
            case _:
                candidates = []
        if any(each and ast.unparse(each).split(".")[-1] == "SandboxError" for each in candidates):
            yield node.lineno


def test_no_source_raises_the_base_class():
    wrong = "raise SandboxError('x')\nraise errors.SandboxError\nkind = A if a else SandboxError\nclass B(SandboxError): ..."
    assert sorted(bare_uses(wrong)) == [1, 2, 3, 4]
    paths = {*TOP.glob("sandbox/**/*.py"), *TOP.glob("agent/**/*.py")} - {TOP / "sandbox/errors.py"}
    sources = {path: text for path in paths if "SandboxError" in (text := path.read_text("utf-8"))}
    assert sources
    assert [f"{path}:{line}" for path, text in sources.items() for line in bare_uses(text)] == []


@pytest.mark.parametrize("kind", PUBLIC)
def test_each_error_is_exported_and_explained(kind):
    assert getattr(sandbox, kind.__name__) is kind and kind.__name__ in sandbox.__all__
    assert issubclass(kind, SandboxError) and "retry" in kind.__doc__ and "session" in kind.__doc__
    assert f"| `{kind.__name__}`" in (TOP / "docs/sandbox.md").read_text("utf-8")
    assert failures.class_in(protocol.Rejected(reason="", payload=failures.payload_for(kind("why")))) is kind


def test_a_server_names_only_public_classes():
    def arrives_as(error):
        return failures.class_in(failures.unserved(1, error))

    assert arrives_as(sandbox.StoreFull("")) is sandbox.StoreFull
    assert arrives_as(refusals.TooMany("")) is sandbox.ServerUnavailable
    assert arrives_as(refusals.RequestTooLarge("")) is sandbox.ServerError
    assert arrives_as(sandbox.StateDamaged("of the server's store")) is sandbox.ServerUnavailable
    for payload in b"", b"SandboxError", b"public_name", b"SystemExit", b"\xff":
        assert failures.class_in(protocol.Rejected(reason="", payload=payload)) is sandbox.ServerError


@pytest.mark.parametrize("kind", [sandbox.CannotStart, sandbox.PackageError, sandbox.BadShare])
def test_a_node_of_a_cluster_hands_back_the_class(kind, monkeypatch):
    from sandbox.backends.ray import actor

    def launch(name, spec):
        raise kind("why")

    monkeypatch.setattr(actor, "launch", launch)
    arrived = pickle.loads(pickle.dumps(actor.JailActor().launch("bubblewrap", None)))
    assert type(arrived) is kind and str(arrived) == "why"


def test_a_caller_can_tell_the_failures_apart(tmp_path):
    (tmp_path / "junk").write_text("junk")
    with Sandbox("restricted") as box:
        box.python("x = 1")
        box.write_file("large", bytes(3 << 20))
        box.save(tmp_path / "saved")
        (mark := box.checkpoint()).release()
        attempts = [
            (sandbox.BadShare, lambda: box.add(tmp_path / "absent")),
            (sandbox.CheckpointFailed, lambda: box.rewind(mark)),
            (sandbox.SaveFailed, lambda: box.save(tmp_path)),
            (sandbox.UsageError, box.flush),
            (sandbox.UsageError, lambda: box.python("print(1)", on_output=lambda text: box.reset())),
            (sandbox.RestoreFailed, lambda: Sandbox.load(tmp_path / "absent")),
            (sandbox.StateDamaged, lambda: Sandbox.load(tmp_path / "junk")),
            (sandbox.LimitExceeded, lambda: Sandbox.load(tmp_path / "saved", limits=Limits(disk_mb=2))),
            (sandbox.StoreUnusable, lambda: sandbox.Store(tmp_path / "junk")),
            (sandbox.AuditFailed, lambda: Sandbox("restricted", audit=tmp_path)),
        ]
        for kind, fail in attempts:
            with pytest.raises(kind):
                fail()
            assert box.python("x").value == "1"
    with pytest.raises(sandbox.SandboxClosed):
        box.python("x")


def test_a_pools_failures():
    with Pool(1, most=1, backend="restricted") as pool, pool.take(), pytest.raises(sandbox.PoolExhausted):
        pool.take(timeout=0)
    with pytest.raises(sandbox.SandboxClosed):
        pool.take()
