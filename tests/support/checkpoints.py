"""Small checkpoints, as transformers and llama.cpp's converter write them."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

D = 16
NAME = "model.layers.{}.self_attn.{}_norm.weight"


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


def write_gguf(path, weights, architecture="gemma3", layers=2, keys=(), tensors=(), **options):
    """`weights` are multipliers, as llama.cpp's converter writes them."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(layers)
    settings = {"embedding_length": 4 * D, "attention.head_count": 4, "attention.key_length": D}
    settings["attention.head_count_kv"] = 2
    for key, value in (settings | dict(keys)).items():
        if value is None:
            continue
        add = {str: writer.add_string, float: writer.add_float32, list: writer.add_array}
        add.get(type(value), writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list(["é", "<b>", ""])
    writer.add_token_scores([0.0, 1.0, 2.0])
    for (layer, side), x in weights.items():
        writer.add_tensor(f"blk.{layer}.attn_{side}_norm.weight", np.asarray(x, np.float32))
    for name, x in dict(tensors).items():
        writer.add_tensor(name, np.asarray(x, np.float32))
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("token_embd.weight", gguf.quantize(np.ones((8, 64)), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_folder(folder, weights, name=NAME, tensors=(), **config):
    folder.mkdir(exist_ok=True)
    named = {name.format(*key): x for key, x in weights.items()} | dict(tensors)
    tensors = {key: np.asarray(x, np.float32) for key, x in named.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | GEMMA | config))
    return folder


def random_weights(layers=2):
    draws = np.random.default_rng(0).normal(size=(layers, 2, D)).astype(np.float32)
    return {(i, side): draws[i, j] for i in range(layers) for j, side in enumerate("qk")}


def plus(weights, offset):
    return {key: x + np.float32(offset) for key, x in weights.items()}


def kinds(findings):
    return [(finding.kind, finding.layers) for finding in findings]


# A small model for each sort of stage, by its settings beside TINY's.
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 1}
ROUTED = EXPERTS | {"n_routed_experts": 2, "n_shared_experts": 1}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {f"linear_{x}_head_dim": 4 for x in ("key", "value")}
SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 8}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
NARROW = {"dense_intermediate_size": 8, "shared_intermediate_size": 8}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
MODELS = [
    ("gemma3_text", {"query_pre_attn_scalar": 21}),
    ("gemma3n_text", SHARING | {"activation_sparsity_pattern": [0.0] * 4}),
    ("gemma4_text", SHARING | {"global_head_dim": 2 * D}),
    ("qwen3", {}),
    ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    ("qwen3_moe", EXPERTS | {"num_experts": 2}),
    ("qwen3_vl_text", {}),
    ("qwen3_vl_moe_text", EXPERTS | {"num_experts": 2}),
    ("qwen3_next", LINEAR | EXPERTS | {"num_experts": 2}),
    ("qwen3_5_text", LINEAR | {"head_dim": 2 * D}),
    ("qwen3_5_moe_text", LINEAR | {"head_dim": 2 * D} | EXPERTS | {"num_experts": 2}),
    ("olmo2", {}),
    ("olmo3", {"layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN}),
    ("olmoe", {"num_experts": 2, "num_experts_per_tok": 1}),
    ("flex_olmo", {"num_experts": 2, "num_experts_per_tok": 1}),
    ("apertus", {}),
    ("dots1", ROUTED),
    ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    ("glm4_moe", ROUTED | {"use_qk_norm": True}),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ("minimax_m2", {"num_local_experts": 2, "num_experts_per_tok": 1, "rotary_dim": D // 2}),
    ("minimax_m3_vl_text", {"num_local_experts": 2, "num_experts_per_tok": 1} | NARROW),
    ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 8}),
    ("hunyuan_v1_dense", {}),
    ("nanochat", {}),
    ("muse_glimmer_text", {}),
    ("cohere", {"use_qk_norm": True}),
]


def cases(models, quick=("gemma4_text", "qwen3_vl_text", "olmo3", "llama4_text", "cohere")):
    marks = {True: [], False: pytest.mark.exhaustive}
    return [pytest.param(*model, id=model[0], marks=marks[model[0] in quick]) for model in models]
