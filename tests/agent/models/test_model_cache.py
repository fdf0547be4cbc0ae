"""The embedded model's files, after a kill, beside another process, and when damaged. No model runs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import constants

from sandbox.agent import ModelError
from sandbox.agent.models.local import conversion, converted, load_local
from sandbox.agent.models.local.cache import draft_of
from sandbox.agent.models.local.decoder import Decoder


@pytest.fixture
def conversions(tmp_path, monkeypatch):
    """The folders in which a stand-in for the conversion has made a model that cannot be loaded."""
    made = []

    def convert(repository, target):
        made.append(target)
        (target / "config.json").write_text("{")

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(conversion, "convert", convert)
    return made


def test_what_a_killed_conversion_left_is_removed(conversions, tmp_path):
    (left := tmp_path / "sandcell" / "a--b-onnx-1.draft" / "a--b-onnx-1").mkdir(parents=True)
    (left / "weights.bin").write_text("half")
    assert [path.name for path in converted("a/b", print).iterdir()] == ["config.json"]
    assert not list(tmp_path.rglob("weights.bin"))


def test_two_first_uses_at_once_convert_once(conversions):
    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: converted("a/b", lambda notice: both.wait(30)), range(2))
    assert one == other and len(conversions) == 1


def test_a_damaged_model_names_the_folder_to_delete(conversions):
    with pytest.raises(ModelError) as caught:
        load_local(print, "a/b")
    assert f"delete {converted('a/b', print)}," in str(caught.value)


def test_an_opening_is_saved_by_one_process_at_a_time_and_a_damaged_one_is_ignored(tmp_path):
    decoder = Decoder.__new__(Decoder)
    saved = tmp_path / "opening.npy"
    vars(decoder).update(_saved=saved, _tokens=[1, 2], _cache=np.ones((2, 1, 1, 4, 1), np.float32))
    with draft_of(saved, wait=False), ThreadPoolExecutor(1) as pool:
        pool.submit(decoder._save).result()
    assert not saved.exists()
    decoder._save()
    assert decoder._load([1, 2]) and not decoder._load([1, 3])
    saved.write_bytes(saved.read_bytes().replace(b"}", b"(", 1))
    assert not decoder._load([1, 2])
