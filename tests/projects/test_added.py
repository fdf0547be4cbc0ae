"""Added packages: their programs, those with no wheel, and what they lack of the system."""

import os
import tempfile

import pytest
from made_up import BUILD_SYSTEM, backend_touching
from support import need
from wheels import make_source, make_wheel, serving

from sandbox import Limits, Policy, Sandbox, SandboxError
from sandbox.backends.docker import engine, layers
from sandbox.backends.docker.image import build_image
from sandbox.backends.jail import Spec
from sandbox.descriptions.abilities import project_note
from sandbox.host import building, system_parts
from sandbox.packages.environments import Environment


def source(folder, name, version, canary, makes=None):
    project = f'[project]\nname = "{makes or name}"\nversion = "{version}"\ndependencies = ["helper"]\n'
    files = {"pyproject.toml": BUILD_SYSTEM + project, "backend.py": backend_touching(canary)}
    return make_source(folder, name, version, files | {f"src/{name}.py": f"def main(): print({version!r})"})


@pytest.mark.parametrize("name", ["bubblewrap", "docker"])
def test_a_package_with_no_wheel_is_built_in_a_sandbox_and_its_program_works(name, index, tmp_path):
    for version in "1.0", "2.0":
        source(index, "raw", version, tmp_path / "canary")
    make_wheel(index, "top", "1.0")  # the newest that would need no build
    make_wheel(index, "top", "2.0", requires=["raw<2"])
    with Sandbox(need(name), packages="top", policy=Policy(["*"])) as box:
        assert box.shell("PYTHONPATH=/nowhere raw-cli; python -I -c 'import top, numpy'").observation == "1.0"
        assert (
            box.python("import subprocess; subprocess.check_output('raw-cli', env={})").value == r"b'1.0\n'"
        )
    assert not (tmp_path / "canary").exists()


def test_a_source_comes_from_the_users_index_and_is_built_once(index, any_backend, tmp_path, monkeypatch):
    (page := tmp_path / "simple" / "far").mkdir(parents=True)
    source(page, "far", "1.0", tmp_path / "canary")
    with serving(tmp_path) as (address, asked):
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"{address}/simple")
        Sandbox(any_backend, packages="far").close()
        monkeypatch.delattr(building, "build")
        with Sandbox(any_backend, packages="far>=1") as box:
            assert box.python("import far; far.main()").stdout == "1.0\n"
    assert "/simple/far/far-1.0.tar.gz" in asked


def test_a_build_cannot_offer_a_wheel_in_another_name(index, any_backend, tmp_path):
    source(index, "liar", "9.0", tmp_path / "canary", makes="helper")
    with pytest.raises(SandboxError, match=r"helper-9\.0.*another package"):
        Sandbox(any_backend, packages="liar")


def test_a_locked_version_that_cannot_be_had_is_told(index, any_backend, tmp_path, caplog):
    (tmp_path / "requirements.txt").write_text("helper\npytest==0.1")
    (tmp_path / "pylock.toml").write_text('[[packages]]\nname = "helper"\nversion = "0.1"')
    for _ in "fetched", "cached":
        caplog.clear()
        with Sandbox(any_backend, project=tmp_path) as box:
            assert caplog.text.count("Other versions were taken for helper (2.0)") == 1
            assert "Other versions were taken for helper (2.0)" in project_note(box)


def test_a_tool_that_cannot_be_had_is_left_out_but_not_what_the_project_runs_on(
    index, any_backend, tmp_path, caplog
):
    (tmp_path / "requirements-dev.txt").write_text("absent\nhelper\npytest==0.1")
    with Sandbox(any_backend, project=tmp_path) as box:
        assert box.python("import helper").ok and "absent is left out" in caplog.text
    caplog.clear()
    Sandbox(any_backend, project=tmp_path).close()
    assert "absent is left out" in caplog.text
    (tmp_path / "requirements.txt").write_text("absent")
    with pytest.raises(SandboxError, match="Cannot fetch absent"):
        Sandbox(any_backend, project=tmp_path)


def test_a_projects_settings_for_uv_do_not_count_even_above_the_temporary_folder(
    index, any_backend, tmp_path, monkeypatch
):
    (theirs := tmp_path / "theirs").mkdir()
    make_wheel(theirs, "planted", "1.0")
    (tmp_path / "uv.toml").write_text(f"find-links = [{str(theirs)!r}]")
    (tmp_path / "requirements.txt").write_text(f"-f {theirs}\nplanted")
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setattr(tempfile, "tempdir", str(theirs))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SandboxError, match="Cannot fetch planted"):
        Sandbox(any_backend, project=".").close()


def test_a_missing_system_library_gets_its_remedy(any_backend):
    load = "import sqlite3; raise ImportError('libzzz.so.3: cannot open shared object file: No such file')"
    with Sandbox(any_backend, policy=Policy(["*"])) as box:
        for result in box.python(load), box.shell("python -c \"import ctypes; ctypes.CDLL('libzzz.so.3')\""):
            assert "`sandcell build --apt libzzz3`" in result.observation


@pytest.mark.parametrize(
    ("output", "packages"),
    [
        ("libgthread-2.0.so.0: cannot open shared object file", "libglib2.0-0"),
        ("libusb-1.0.so.0: cannot open shared object file", "libusb-1.0-0"),
        ("bash: line 1: npm: command not found", "nodejs npm"),
        ("error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory", "gcc g++ python3-dev"),
        ("cat: abcc: No such file or directory", None),
    ],
)
def test_the_remedy_names_debians_package(output, packages):
    said = system_parts.advice(output)
    assert f"--apt {packages}`" in said if packages else not said


def test_the_image_has_what_everyday_wheels_and_projects_need():
    load = (
        "import ctypes; [ctypes.CDLL(f'lib{each}') for each in ('gomp.so.1', 'GL.so.1', 'gthread-2.0.so.0')]"
    )
    with Sandbox(need("docker"), policy=Policy(["*"])) as box:
        assert box.python(load).ok and box.shell("pytest --version && make --version && patch --version").ok


def test_layers_do_not_pile_up_in_the_engine(index, monkeypatch):
    need("docker")
    monkeypatch.setattr(layers, "_MAX_VENVS", 1)
    monkeypatch.setattr(layers, "_GRACE_SECONDS", 0)
    connected = engine.connect(seconds=60)
    tag = f"sandcell-test:{os.urandom(6).hex()}"

    def rebuild_the_image():
        with layers._container(api, engine.DEFAULT_IMAGE, [], "65534:65534") as container:
            api.commit(container, *tag.split(":"), changes=[f"LABEL build={os.urandom(6).hex()}"])

    def image_for(version):
        environment = Environment(files={"version": version})
        spec = Spec(Limits(), [], tag, None, [], {}, builder=None, python_environment=environment)
        return layers.image_with(connected, tag, spec.wanted, spec)

    with connected.api as api:
        monkeypatch.setattr(layers, "_target", lambda *given: None)  # nothing is fetched
        rebuild_the_image()
        try:
            first, second = map(image_for, "12")
            assert [layers._exists(api, each) for each in (first, second)] == [False, True]
            rebuild_the_image()
            third = image_for("2")
            assert [layers._exists(api, each) for each in (second, third)] == [False, True]
        finally:
            api.remove_image(tag)


@pytest.mark.parametrize("name", ["a; b", "-y", "curl-", "a\nRUN b", ""])
def test_apt_takes_only_names(name):
    with pytest.raises(ValueError, match="not the name of a Debian package"):
        build_image(apt=[name])
