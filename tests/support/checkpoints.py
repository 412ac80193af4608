"""Small checkpoints, as transformers and llama.cpp's converter write them."""

import json

import gguf
import numpy as np
import safetensors.numpy

D = 16


TINY = {
    "hidden_size": 4 * D,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": D,
    "vocab_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


GEMMA = TINY | {"query_pre_attn_scalar": D}


def write_gguf(path, weights, architecture="gemma3", layers=2, keys=(), **options):
    """`weights` are multipliers, as llama.cpp's converter writes them."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(layers)
    settings = {"embedding_length": 4 * D, "attention.head_count": 4, "attention.key_length": D}
    for key, value in (settings | dict(keys)).items():
        add = writer.add_string if isinstance(value, str) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_token_list(["é", "<b>", ""])
    writer.add_token_scores([0.0, 1.0, 2.0])
    for (layer, side), x in weights.items():
        writer.add_tensor(f"blk.{layer}.attn_{side}_norm.weight", np.asarray(x, np.float32))
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("token_embd.weight", gguf.quantize(np.ones((8, 64)), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_folder(folder, weights, **config):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"model.layers.{layer}.self_attn.{side}_norm.weight": np.asarray(x, np.float32)
        for (layer, side), x in weights.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | GEMMA | config))
    return folder


def random_weights(layers=2):
    draws = np.random.default_rng(0).normal(size=(layers, 2, D)).astype(np.float32)
    return {(i, side): draws[i, j] for i in range(layers) for j, side in enumerate("qk")}


def plus(weights, offset):
    return {key: x + np.float32(offset) for key, x in weights.items()}
