import pytest
from wheels import fetching_from, make_wheel, removing_images, repack, repack_pytest


@pytest.fixture(scope="session")
def shelves(tmp_path_factory):
    """A folder of wheels, a cache and the engine's layers, which all of these tests share."""
    (folder := tmp_path_factory.mktemp("index") / "wheels").mkdir()
    repack_pytest(folder)
    make_wheel(folder, "pytest", "0.1")  # for a project whose tests are not run, as it needs no compiling
    repack(folder, "setuptools")
    for version in "1.0", "2.0":
        make_wheel(folder, "helper", version)
    with removing_images():
        yield folder, folder.with_name("cache")


@pytest.fixture(scope="module")
def index(shelves):
    with fetching_from(*shelves) as folder:
        yield folder
