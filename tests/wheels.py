"""Makes wheels and source archives, so that no test of packages or projects needs the public index."""

import contextlib
import functools
import http.server
import io
import os
import re
import tarfile
import zipfile
from importlib import metadata

import pytest
from listeners import http_server

from sandbox.backends.docker import layers

# What pytest and setuptools do not import here, and would take seconds to compile.
_UNUSED = re.compile(
    r"pygments/(lexers/(?!__init__|_mapping|python|diff|special)|styles/(?!__init__|_mapping))|/tests/"
)


def make_wheel(folder, name, version, files=None, requires=(), tag="py3-none-any"):
    record = f"{name}-{version}.dist-info"
    files = dict(files or {f"{name}/__init__.py": f"VERSION = {version!r}"})
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files[f"{record}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
    files[f"{record}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    files[f"{record}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{record}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def make_source(folder, name, version, files):
    with tarfile.open(path := folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
        for inner, text in files.items():
            (entry := tarfile.TarInfo(f"{name}-{version}/{inner}")).size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path


def repack(folder, *names):
    """Makes wheels of pure distributions that are installed beside the tests."""
    for found in map(metadata.distribution, names):
        with zipfile.ZipFile(folder / f"{found.name}-{found.version}-py3-none-any.whl", "w") as wheel:
            paths = [each for each in found.files if each.suffix != ".pyc" and each.parts[0] != ".."]
            paths = [each for each in paths if not _UNUSED.search(str(each))]
            for path in paths:
                is_record = path.name == "RECORD" and len(path.parts) == 2
                wheel.writestr(
                    str(path), "".join(f"{p},,\n" for p in paths) if is_record else path.read_binary()
                )


def repack_pytest(folder):
    repack(folder, "pytest", "pluggy", "iniconfig", "packaging", "pygments")


@contextlib.contextmanager
def only_source(folder, cache):
    """Makes a folder the only source of packages, with a cache of its own. Removes the images made meanwhile."""
    with removing_images(), fetching_from(folder, cache):
        yield folder


@contextlib.contextmanager
def fetching_from(folder, cache):
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            patch.delenv(name)
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}
        for name, value in (settings | {"XDG_CACHE_HOME": str(cache), "UV_NO_CONFIG": "1"}).items():
            patch.setenv(name, value)
        yield folder


@contextlib.contextmanager
def removing_images():
    built, build = [], layers._build
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "_build", lambda *given: (build(*given), built.append((given[0], given[-1]))))
        yield
        for api, tag in reversed(built):
            if layers._exists(api, tag):
                api.remove_image(tag, force=True)
            api.close()


@contextlib.contextmanager
def serving(folder):
    """Serves a folder on loopback. Yields its address, and the list of the paths that are asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http_server(handler) as port:
        yield f"http://127.0.0.1:{port}", asked
