"""`packages=`, with wheels made here and an index on loopback or in a folder."""

import functools
import hashlib
import http.server
import io
import os
import re
import secrets
import shutil
import tarfile
import tomllib
from pathlib import Path

import pytest
from listeners import http_server
from support import missing, need
from wheels import make_wheel, only_source

from sandbox import Sandbox, SandboxError, Status
from sandbox.backends.docker import engine, image
from sandbox.doctor import advice
from sandbox.packages import indexes

ROOT = Path(__file__).parents[2]


@pytest.fixture
def index(tmp_path):
    """An empty folder of wheels, as the only source; and an empty cache."""
    with only_source(tmp_path / "wheels", tmp_path / "cache") as folder:
        yield folder


@pytest.fixture
def name():
    """An engine's cache outlasts a test."""
    return f"demo{secrets.token_hex(4)}"


def test_a_package_and_what_it_needs_can_be_imported_read_only_and_again_offline(
    backend, index, name, tmp_path
):
    canary = tmp_path / "canary"
    touch = f"import os; os.path.isdir({str(tmp_path)!r}) and os.access({str(index)!r}, 0) and open({str(canary)!r}, 'w')"
    files = {"tool/__init__.py": f"{touch}\nimport helper", "a.pth": touch, "sitecustomize.py": touch}
    for version in "1.0", "2.0":
        make_wheel(index, name, version, files, ["helper", "numpy", "absent; sys_platform == 'win32'"])
    make_wheel(index, "helper", "3.0")
    with Sandbox(backend) as plain:
        make_wheel(index, "numpy", plain.versions()["numpy"], {"numpy.py": "raise SystemExit"})
        assert "--with NAME" in plain.python("import tool").observation
    make_wheel(index, "numpy", "99.0", {"numpy.py": "raise SystemExit"})
    for _ in range(2):
        with Sandbox(backend, packages=[f"{name.upper()} < 2"]) as box:
            assert (
                box.python("import helper, tool, numpy; helper.VERSION, numpy.ones(2).size").value
                == "('3.0', 2)"
            )
            assert box.versions()["tool"] == "1.0" and "helper" not in box.versions()
            assert re.search("Read-only|Permission", box.python("open(tool.__file__, 'a')").error)
        shutil.rmtree(index, ignore_errors=True)
    assert not canary.exists()


def test_wheels_are_for_the_guests_python_and_win_over_its_own(backend, index, name):
    for minor in range(11, 20):
        files = {"tabulate.py": f"MINOR = {minor}", "json.py": "raise SystemExit"}
        needs = [f"only{minor}; python_version == '3.{minor}'", "absent; python_version < '3.11'"]
        tag = f"cp3{minor}-cp3{minor}-manylinux2014_{os.uname().machine}"
        make_wheel(index, name, "1.0", files, needs, tag)
        make_wheel(index, f"only{minor}", "1.0")
    with Sandbox(backend, packages=name) as box:
        code = "import json, sys, tabulate; __import__(f'only{tabulate.MINOR}'); tabulate.MINOR == sys.version_info[1]"
        assert box.python(code).value == "True"


def test_a_remote_engine_gets_them_too(index, name, monkeypatch):
    need("docker")
    monkeypatch.setattr(engine.Engine, "is_local", False)
    make_wheel(index, name, "1.0")
    with Sandbox("docker", packages=[name]) as box:
        assert box.python(f"import {name}").ok
        jail = box.core.connection.channel._jail
        assert not jail._api.inspect_container(jail._id)["Mounts"]  # nothing of this machine's


def test_podman_gets_them_too(index, name, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", os.environ.get("SANDCELL_TEST_PODMAN") or pytest.skip("no Podman"))
    make_wheel(index, name, "1.0")
    with Sandbox("docker", packages=[name]) as box:
        assert box.python(f"import {name}").ok


def test_pips_own_settings_choose_the_index(any_backend, index, name, tmp_path, monkeypatch):
    (page := index / "simple" / name).mkdir(parents=True)
    make_wheel(page, name, "1.0")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=index)
    with http_server(handler) as port:
        address = f"http://ann:hush@127.0.0.1:{port}/simple"
        (settings := tmp_path / "pip.conf").write_text(
            f"[install]\nindex-url = {address}\nextra-index-url =\n"
        )
        monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
        monkeypatch.delenv("PIP_NO_INDEX")
        with Sandbox(any_backend, packages=[name]) as box:
            assert box.python(f"import {name}").ok and "hush" not in box.shell("printenv").stdout
        with pytest.raises(SandboxError, match=r"Cannot fetch absent.*not found") as caught:
            Sandbox(any_backend, packages=["absent"])
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize("wanted", ["source", "links"])
def test_nothing_is_ever_built_on_the_host(wanted, index, tmp_path):
    script = f"open({str(tmp_path / 'canary')!r}, 'w')".encode()
    with tarfile.open(source := index / "source-1.0.tar.gz", "w:gz") as archive:
        (entry := tarfile.TarInfo("source-1.0/setup.py")).size = len(script)
        archive.addfile(entry, io.BytesIO(script))
    make_wheel(index, "links", "1.0", requires=[f"source @ {source.as_uri()}"])
    with pytest.raises(
        SandboxError,
        match=f"^Cannot fetch {wanted}" + ".*has no wheel, and its build failed" * (wanted == "source"),
    ):
        Sandbox(packages=[wanted])  # "auto" does not go on to try each backend
    assert not (tmp_path / "canary").exists()


@pytest.mark.parametrize(
    "wanted",
    ["-e.", "--index-url=x", ".", "./a", "a/b", "a.whl", "a-1.tar.gz", "a @ file:///a", "https://a", "a\n-r b", "a b", "", "a; x"],
)  # fmt: skip
def test_only_a_name_is_taken(wanted):
    with pytest.raises(ValueError, match="not a package's name"):
        Sandbox(packages=[wanted], launcher=None)


def test_a_name_is_text():
    with pytest.raises(TypeError, match="list of str"):
        Sandbox(packages=[1])


@pytest.mark.parametrize(
    "code", ["pip install x", "!pip install x", "%pip install x", "!python -m pip install x", "import x"]
)
def test_the_model_is_told_what_the_user_can_do(code, any_box):
    result = any_box.python(code)
    assert result.status is Status.ERROR and result.observation.count("--with NAME, /install NAME") == 1


def test_the_image_and_the_extra_hold_the_same_libraries():
    recipe = (ROOT / "Dockerfile.sandbox").read_text()
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["data"]
    in_image = re.search(":all:(.*?)&&", recipe, re.DOTALL)[1].replace("\\", "").split()
    with_only_caps = [re.sub(r">=[\d.]+,?", "", each) for each in extra]
    assert sorted(each.strip("'") for each in in_image) == sorted(with_only_caps)
    steps = [line for line in recipe.splitlines() if line and not line.startswith(("#", "LABEL"))]
    assert (
        recipe.splitlines()[-1]
        == f"LABEL sandcell.recipe={hashlib.sha256(chr(10).join(steps).encode()).hexdigest()[:12]}"
    )


def test_the_everyday_libraries_are_there(box):
    names = "scipy.stats sklearn.linear_model pyarrow.parquet seaborn tabulate xlrd pypdf pdfplumber docx"
    assert box.python(f"import {', '.join(names.split())}", timeout=120).observation.endswith(
        "printed nothing."
    )


def test_doctor_says_when_the_image_is_older_than_the_dockerfile(monkeypatch):
    if advice(need("docker")):
        missing("the image is out of date; run `sandcell build`")
    monkeypatch.setattr(image, "_dockerfile", lambda: b"FROM a\nLABEL sandcell.recipe=newer\n")
    assert "sandcell build" in advice("docker") and advice("bubblewrap") is None


def test_uv_trusts_the_systems_certificates_unless_the_user_has_chosen(monkeypatch):
    for name in "UV_SYSTEM_CERTS", "UV_NATIVE_TLS":
        monkeypatch.delenv(name, raising=False)
    assert indexes.for_uv()[1].items() >= {("UV_SYSTEM_CERTS", "1"), ("UV_NATIVE_TLS", "1")}
    monkeypatch.setenv("UV_NATIVE_TLS", "0")
    assert "UV_SYSTEM_CERTS" not in indexes.for_uv()[1]
