"""The packages come from a folder of wheels, and the model edits the file and runs the tests."""

from pathlib import Path

from scripted import call
from wheels import only_source, repack, repack_pytest

EDIT = """
from pathlib import Path
path = Path("src/shop/__init__.py")
path.write_text(path.read_text().replace("100 + discount", "100 - discount"))
"""
SCRIPT = [call("python", code=EDIT), call("terminal", command="pytest -q"), "The discount was added."]


def prepare(request):
    if request.getfixturevalue("any_backend") != "docker":  # "auto" would take it, and spend 10 s on images
        request.getfixturevalue("monkeypatch").setenv("DOCKER_HOST", f"unix://{Path.cwd()}/no-engine")
    with only_source(Path("wheels").absolute(), Path("cache").absolute()) as folder:
        repack_pytest(folder)
        repack(folder, "setuptools")
        yield
