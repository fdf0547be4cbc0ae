"""Small made-up projects."""

import subprocess

# A build backend that needs nothing. It tries to touch CANARY, which only code on the host could.
BACKEND = """
import contextlib, os, tomllib, zipfile

with contextlib.suppress(OSError):
    open(CANARY, "w").close()

def _build(folder, files):
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]
    name, version = project["name"], project["version"]
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\\n" for each in project.get("dependencies", []))
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n{needs}"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/entry_points.txt"] = (
        f"[console_scripts]\\n{name}-cli = {name}:main\\nls = {name}:main\\n" + project.get("entries", "")
    )
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl"

def build_wheel(folder):
    return _build(folder, {name: open(f"src/{name}").read() for name in os.listdir("src")})

def build_editable(folder):
    open("src/shop/_version.py", "w").write("BUILT = True")
    return _build(folder, {"shop.pth": os.path.abspath("src")})
"""
BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
TESTS = """
import importlib.metadata, subprocess, sys
import helper, shop

def test_total():
    assert shop.total([1, 2]) == 3

def test_installed(from_the_plugin):
    assert importlib.metadata.version("shop") == "1.5" and helper.VERSION == "1.0"
    assert subprocess.check_output(["shop-cli"], cwd="/", text=True) == "open\\n"
    subprocess.run([sys.executable, "-I", "-c", "import shop._version, helper"], cwd="/", check=True)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def git(folder, *words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def backend_touching(canary):
    return f"CANARY = {str(canary)!r}\n{BACKEND}"


def shop(folder):
    """A src layout with a generated file, a console script, a pytest plugin and a lock file."""
    project = '[project]\nname = "shop"\nversion = "1.5"\ndependencies = ["helper"]\n'
    files = {
        "pyproject.toml": f'{BUILD_SYSTEM}{project}entries = "[pytest11]\\nshop = shop.plugin"\n',
        "backend.py": backend_touching(folder.parent / "canary"),
        "uv.lock": '[[package]]\nname = "helper"\nversion = "1.0"\n',
        ".gitignore": "_version.py\n*.log\n",
        "debug.log": "",
        "NOTES.md": "",
        "src/shop/__init__.py": "def total(prices):\n    return sum(prices)\n\ndef main():\n    print('open')\n",
        "src/shop/plugin.py": "import pytest\n\n@pytest.fixture\ndef from_the_plugin():\n    pass\n",
        "tests/test_shop.py": TESTS,
    }
    return write(folder, files)
