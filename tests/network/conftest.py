import pytest
import trustme
from listeners import WebServer, World, without_proxies


@pytest.fixture(scope="module", autouse=True)
def settings():
    with without_proxies() as patch:
        yield patch


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def authority(settings, tmp_path_factory):
    """The only one that the host trusts. Loading the usual hundreds would be most of a request's time."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(path := tmp_path_factory.mktemp("authority") / "ca.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        settings.setenv(name, str(path))
    settings.setenv("SSL_CERT_DIR", str(path.parent))
    return authority


@pytest.fixture(scope="module")
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(scope="module")
def secure_web(authority):
    with WebServer(authority.issue_cert("localhost", "api.test", "other.test", "*.wild.test")) as server:
        yield server
