"""Write SmolLM2 or 3 as 8-bit GGUF, for llama.cpp or Ollama: `python make_gguf.py OUT.gguf [REPOSITORY]`."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

from sandbox.agent.models.local import REPOSITORY
from sandbox.agent.models.local.weights import download, read_tensors


def make_gguf(target: Path, repository: str = REPOSITORY) -> None:
    is_third = "SmolLM3" in repository
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    source = download(repository, shards) if is_third else download(repository)
    config, tokenizer, chat = (
        json.loads((source / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "smollm3" if is_third else "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = {t["content"]: "CONTROL" if t["special"] else "USER_DEFINED" for t in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe" if is_third else "smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kinds.get(t, "NORMAL")] for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if "chat_template" in chat:  # SmolLM3's is in smollm3.Modelfile
        writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, read in read_tensors(source).items():
        weight = read()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves the rotary halves of each head
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        packed = gguf.quantize(np.ascontiguousarray(weight), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(target)


if __name__ == "__main__":
    make_gguf(Path(sys.argv[1]), *sys.argv[2:])
