"""Fetches SmolLM2 and converts it, once, into CTranslate2's 8-bit format. Needs no PyTorch."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sandbox.extras import require

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_BLOCK = 256


def converted(repository: str, notify: Callable[[str], object]) -> Path:
    """Returns the folder of the converted model in the Hugging Face cache, and makes it at first use."""
    assets = Path(require("huggingface_hub.constants", extra="local").HF_ASSETS_CACHE)
    target = assets / "sandcell" / f"{repository.replace('/', '--')}-int8-rotated"
    if not target.exists():
        notify(f"First use: fetching {repository} and converting it, into {target.parent}.")
        source = download(repository)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so an interrupted run leaves no half of a model.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            _convert(source, draft)
            if not target.exists():  # another process may have been quicker
                draft.rename(target)
    return target


def download(repository: str, weights: Sequence[str] = ("model.safetensors",)) -> Path:
    hub = require("huggingface_hub", extra="local")
    paths = [hub.hf_hub_download(repository, name) for name in (*_FILES, *weights)]  # with progress bars
    return Path(paths[0]).parent


def read_tensors(source: Path) -> dict[str, Callable[[], Any]]:
    """Maps each tensor's name to a function that reads it as float32, since NumPy has no bfloat16."""
    np = require("numpy", extra="local")

    def read(data: Any, entry: dict[str, Any]) -> Any:
        if entry["dtype"] != "BF16":
            raise ValueError(f"Expected bfloat16 weights, and found {entry['dtype']}.")
        begin, end = entry["data_offsets"]
        upper_halves = data[begin:end].view("<u2")
        return np.left_shift(upper_halves, 16, dtype=np.uint32).view(np.float32).reshape(entry["shape"])

    tensors: dict[str, Callable[[], Any]] = {}
    for path in sorted(source.glob("model*.safetensors")):
        data = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        index = json.loads(data[8:start].tobytes())
        index.pop("__metadata__", None)
        tensors |= {name: partial(read, data[start:], entry) for name, entry in index.items()}
    return tensors


def _convert(source: Path, target: Path) -> None:
    """Writes the model in 8 bits, with its hidden state rotated.

    A few channels of this model's hidden state are huge, and 8-bit arithmetic rounds the others away.

    Rotating the hidden state by a Hadamard matrix spreads them over all channels (as in QuaRot). RMS norm
    does not notice a rotation once its gains are moved into the next weights, so the model is the same.
    """
    np = require("numpy", extra="local")
    specs = require("ctranslate2.specs", extra="local")
    config = json.loads((source / "config.json").read_bytes())
    tensors = read_tensors(source)
    hadamard = np.ones((1, 1), np.float32)
    while len(hadamard) < _BLOCK and config["hidden_size"] % (2 * len(hadamard)) == 0:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / np.float32(2**0.5)

    def tensor(name: str) -> Any:
        return tensors[f"model.{name}.weight"]()

    def rotated(weight: Any) -> Any:
        return (weight.reshape(-1, len(hadamard)) @ hadamard).reshape(weight.shape)

    def store(layer: Any, weight: Any) -> None:
        layer.weight_scale = 127 / np.maximum(np.abs(weight).max(axis=1), np.float32(1e-12))
        layer.weight = np.ascontiguousarray(np.rint(weight * layer.weight_scale[:, None]).astype(np.int8))

    def reads_state(layer: Any, norm: Any, gains: Any, weight: Any) -> None:
        norm.gamma = np.ones_like(gains)
        store(layer, rotated(weight * gains))

    heads = config["num_attention_heads"]
    shared_heads = config["num_key_value_heads"]
    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        heads,
        num_heads_kv=None if shared_heads == heads else shared_heads,
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
    )
    decoder = spec.decoder
    decoder.scale_embeddings = False
    store(decoder.embeddings, rotated(tensor("embed_tokens")))
    reads_state(decoder.projection, decoder.layer_norm, tensor("norm"), tensor("embed_tokens"))
    for number, layer in enumerate(decoder.layer):
        at = f"layers.{number}"
        attention = layer.self_attention
        ffn = layer.ffn
        fused = np.concatenate([tensor(f"{at}.self_attn.{part}_proj") for part in "qkv"])
        reads_state(attention.linear[0], attention.layer_norm, tensor(f"{at}.input_layernorm"), fused)
        store(attention.linear[1], rotated(tensor(f"{at}.self_attn.o_proj").T).T)
        gains = tensor(f"{at}.post_attention_layernorm")
        reads_state(ffn.linear_0, ffn.layer_norm, gains, tensor(f"{at}.mlp.gate_proj"))
        reads_state(ffn.linear_0_noact, ffn.layer_norm, gains, tensor(f"{at}.mlp.up_proj"))
        store(ffn.linear_1, rotated(tensor(f"{at}.mlp.down_proj").T).T)

    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    spec.register_vocabulary(sorted(vocabulary, key=vocabulary.get))
    spec.config.bos_token = "<|im_start|>"
    spec.config.eos_token = "<|im_end|>"
    spec.config.unk_token = "<|endoftext|>"
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize()
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")
