import pytest
from wheels import make_wheel, only_source, repack, repack_pytest


@pytest.fixture(scope="session")
def shelves(tmp_path_factory):
    """A folder of wheels and a cache, which all of these tests share."""
    (folder := tmp_path_factory.mktemp("index") / "wheels").mkdir()
    repack_pytest(folder)
    repack(folder, "setuptools")
    for version in "1.0", "2.0":
        make_wheel(folder, "helper", version)
    return folder, folder.with_name("cache")


@pytest.fixture(scope="module")
def index(shelves):
    with only_source(*shelves) as folder:
        yield folder
