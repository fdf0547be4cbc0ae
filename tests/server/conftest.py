import pytest
from serving import Served


@pytest.fixture(scope="session")
def strict(any_backend, tmp_path_factory):
    """A server with the default policy, low ceilings and an audit log."""
    folder = tmp_path_factory.mktemp("strict")
    (folder / "given.txt").write_text("from the owner")
    flags = "--timeout 2 --memory-mb 128 --disk-mb 8 --sessions 3 --token-sessions 2 --waiting-calls 2 --request-mb 3"
    flags += f" --audit {folder}/audit.jsonl -f {folder}/given.txt --allow-host Box.example --allow-origin https://app.example -v"
    env = {"SANDCELL_URL": "http://127.0.0.1:1", "SANDCELL_TOKEN": "unused-0123456789"}
    with Served("--backend", any_backend, *flags.split(), env=env) as server:
        server.audit = folder / "audit.jsonl"
        yield server
        assert not any(token in server.log() + server.audit.read_text() for token in server.tokens.values())
        assert "Traceback" not in server.log()


@pytest.fixture(autouse=True)
def away_from_the_users_settings(no_settings):
    """A client of these tests must not find a server of whoever runs them."""
