"""The GPT of examples/watch_logits.py without QK-norm, with its parameters in the same order."""

from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

_LAYERS, _WIDTH, _HEADS, _TOKENS = 4, 64, 4, 64


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp_norm = nn.LayerNorm(_WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        y = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, _WIDTH), nn.Embedding(_TOKENS, _WIDTH)
        blocks = (_Block() for _ in range(_LAYERS))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.tokens(ids) + self.positions.weight)
