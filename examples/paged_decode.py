"""Serve a small Qwen3 with YaRN from a paged cache: python examples/paged_decode.py

The weights are random, so nothing is downloaded. Each step takes the new tokens of all sequences
as one flat batch, and one call for each layer does all that comes between QKV and attention.
"""

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import Qwen3Config, Qwen3ForCausalLM

import qknorm

BLOCK_SIZE, BLOCKS = 4, 64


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
    def __init__(self, model):
        self.model, config = model, model.config
        self.rope = qknorm.Rope.from_config(config)
        self.norm = qknorm.Norm(eps=config.rms_norm_eps, weight_offset=0)
        self.heads = [config.num_attention_heads, *2 * [config.num_key_value_heads]]
        attention = [layer.self_attn for layer in model.model.layers]
        self.qkv = [
            torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight]) for a in attention
        ]
        shape = BLOCKS, BLOCK_SIZE, config.num_key_value_heads, config.head_dim
        self.caches = torch.zeros(len(attention), 2, *shape, dtype=model.dtype)

    @torch.no_grad()
    def generate(self, prompts, steps):
        """The greedy continuation of each list of tokens."""
        texts, new = [list(prompt) for prompt in prompts], prompts
        free, tables = list(range(BLOCKS)), [[] for _ in prompts]
        for _ in range(steps):
            positions, slots = [], []
            for text, tokens, table in zip(texts, new, tables, strict=True):
                while len(table) * BLOCK_SIZE < len(text):
                    table.append(free.pop())
                positions.append(p := torch.arange(len(text) - len(tokens), len(text)))
                slots.append(torch.tensor(table)[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE)
            flat = torch.tensor([token for tokens in new for token in tokens])
            new = self.step(flat, positions, torch.cat(slots), tables).argmax(-1, True).tolist()
            texts = [text + tokens for text, tokens in zip(texts, new, strict=True)]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    def step(self, tokens, positions, slots, tables):
        """The logits after each sequence's last token."""
        decoder, lengths = self.model.model, [len(p) for p in positions]
        x = decoder.embed_tokens(tokens)
        for layer, qkv, (k_cache, v_cache) in zip(
            decoder.layers, self.qkv, self.caches, strict=True
        ):
            attention = layer.self_attn
            packed = linear(layer.input_layernorm(x), qkv).unflatten(-1, (sum(self.heads), -1))
            q = qknorm.qk_norm_into_cache(
                *packed.split(self.heads, 1),
                attention.q_norm.weight,
                attention.k_norm.weight,
                k_cache=k_cache,
                v_cache=v_cache,
                slots=slots,
                rope=self.rope,
                positions=torch.cat(positions),
                query_scale=attention.scaling,
                norm=self.norm,
            )
            sequences = zip(q.split(lengths), positions, tables, strict=True)
            y = torch.cat(
                [attend(q, p, k_cache[table], v_cache[table]) for q, p, table in sequences]
            )
            x = x + attention.o_proj(y.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x[torch.tensor(lengths).cumsum(0) - 1]))


def attend(q, positions, k_blocks, v_blocks):
    """One sequence's attention. A real server's kernel reads the blocks where they lie."""
    q, k, v = (x.flatten(0, -3).transpose(0, 1) for x in (q, k_blocks, v_blocks))
    seen = torch.arange(k.shape[1]) <= positions[:, None]
    return scaled_dot_product_attention(q, k, v, seen, scale=1.0, enable_gqa=True).transpose(0, 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    prompts = [list(b"Queries and keys"), list(b"RoPE")]
    for tokens in Server(small_qwen3()).generate(prompts, steps=24):
        print(*tokens)
