"""Serve a small Qwen3 with YaRN from a paged cache.

    python examples/paged_decode.py [--compile] [--fp8]

The weights are random, so nothing is downloaded. Each step takes the new tokens of all sequences
as one flat batch, and one call for each layer does all that comes between QKV and attention.
All layers' keys and values lie in one pool.
"""

import argparse

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import Qwen3Config, Qwen3ForCausalLM

import qknorm

BLOCK_SIZE, BLOCKS = 4, 64
FP8 = torch.float8_e4m3fn


def small_qwen3():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    config = Qwen3Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=64,
        rope_scaling=yarn,
        initializer_range=0.2,
    )
    return Qwen3ForCausalLM(config).eval()


class Server:
    def __init__(self, model, compile=False, fp8=False):
        self.model, config = model, model.config
        self.rope = qknorm.Rope.from_config(config)
        self.norm = qknorm.Norm(eps=config.rms_norm_eps, weight_offset=0)
        self.heads = [config.num_attention_heads, *2 * [config.num_key_value_heads]]
        attention = [layer.self_attn for layer in model.model.layers]
        self.qkv = [
            torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight]).detach()
            for a in attention
        ]
        shape = len(attention), BLOCKS, 2, BLOCK_SIZE, config.num_key_value_heads, config.head_dim
        self.pool = torch.zeros(shape, dtype=FP8 if fp8 else model.dtype)
        # The norm bounds each channel of a key, so this scale cannot overflow and needs no
        # calibration. The values keep a scale of 1.
        unit = config.head_dim**0.5 * self.rope.magnitude / torch.finfo(FP8).max
        self.k_scales = [
            unit * a.k_norm.weight.detach().float().abs().max() if fp8 else None for a in attention
        ]
        if compile:
            self.step = torch.compile(self.step, fullgraph=True, dynamic=True)

    @torch.inference_mode()
    def generate(self, prompts, steps):
        """The greedy continuation of each list of tokens."""
        texts, new = [list(prompt) for prompt in prompts], prompts
        # Each sequence has a table of its blocks, which may lie anywhere in the pool.
        blocks = -(-(max(map(len, prompts)) + steps) // BLOCK_SIZE)
        tables = torch.randperm(BLOCKS)[: len(prompts) * blocks].view(len(prompts), blocks)
        for _ in range(steps):
            lengths = torch.tensor([len(tokens) for tokens in new])
            spans = zip(texts, new, strict=True)
            positions = torch.cat([torch.arange(len(t) - len(n), len(t)) for t, n in spans])
            flat = torch.tensor([token for tokens in new for token in tokens])
            logits = self.step(flat, positions, tables.repeat_interleave(lengths, 0))
            new = logits[lengths.cumsum(0) - 1].argmax(-1, True).tolist()
            texts = [text + tokens for text, tokens in zip(texts, new, strict=True)]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    def step(self, tokens, positions, tables):
        """The logits after each token. `tables` has a row for each: its sequence's blocks."""
        block = tables.gather(1, positions[:, None] // BLOCK_SIZE)[:, 0]
        slots = block * BLOCK_SIZE + positions % BLOCK_SIZE
        decoder = self.model.model
        x = decoder.embed_tokens(tokens)
        for i, layer in enumerate(decoder.layers):
            attention, k_scale = layer.self_attn, self.k_scales[i]
            k_cache, v_cache = self.pool[i].unbind(1)
            packed = linear(layer.input_layernorm(x), self.qkv[i])
            q = qknorm.qk_norm_into_cache(
                *packed.unflatten(-1, (sum(self.heads), -1)).split(self.heads, 1),
                attention.q_norm.weight,
                attention.k_norm.weight,
                k_cache=k_cache,
                v_cache=v_cache,
                slots=slots,
                rope=self.rope,
                positions=positions,
                query_scale=attention.scaling,
                norm=self.norm,
                k_scale=k_scale,
            )
            y = attend(q, positions, k_cache[tables], v_cache[tables], k_scale)
            x = x + attention.o_proj(y)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x))


def attend(q, positions, k_blocks, v_blocks, k_scale):
    """Each token attends to its sequence. A real server's kernel reads blocks where they lie."""
    k, v = (x.to(q.dtype).flatten(1, 2).transpose(1, 2) for x in (k_blocks, v_blocks))
    k = k if k_scale is None else k * k_scale
    seen = torch.arange(k.shape[2]) <= positions[:, None, None, None]
    y = scaled_dot_product_attention(q[:, :, None], k, v, seen, scale=1.0, enable_gqa=True)
    return y.flatten(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a small Qwen3 from a paged cache.")
    parser.add_argument("--compile", action="store_true", help="compile the step as one graph")
    parser.add_argument("--fp8", action="store_true", help="keep keys and values in float8")
    options = parser.parse_args()
    torch.manual_seed(0)
    prompts = [list(b"Queries and keys"), list(b"RoPE")]
    for tokens in Server(small_qwen3(), **vars(options)).generate(prompts, steps=24):
        print(*tokens)
