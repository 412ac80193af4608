"""Train a small model with Muon, and hold its logits down with QK-clip, as Kimi K2 does.

    python examples/qk_clip.py

After each step, a head whose largest logit passed the threshold has its query and key weights
shrunk by `threshold / logit` in all. The model learns to predict the next byte of Python's help.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import qknorm

LAYERS, WIDTH, HEADS, TOKENS, BATCH = 2, 64, 4, 64, 8
HEAD_DIM, ROPE_DIM = 16, 8


def by_head(x, heads):
    return x.unflatten(-1, (heads, -1))


def rows_by_head(linear):
    """A view of the weight, as `[HEADS, channels of a head, inputs]`."""
    return linear.weight.unflatten(0, (HEADS, -1))


def rotated(q, k):
    return qknorm.qk_norm(q, k, norm=None, rope=qknorm.Rope(), positions=torch.arange(q.shape[1]))


def attend(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y.transpose(1, 2).flatten(2)


class GroupedAttention(nn.Module):
    def __init__(self, kv_heads=2):
        super().__init__()
        self.kv_heads = kv_heads
        self.q = nn.Linear(WIDTH, HEADS * HEAD_DIM, bias=False)
        self.kv = nn.Linear(WIDTH, kv_heads * 2 * HEAD_DIM, bias=False)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)

    def forward(self, x):
        k, v = by_head(self.kv(x), self.kv_heads).chunk(2, -1)
        return self.out(attend(*rotated(by_head(self.q(x), HEADS), k), v))

    def clip(self, factors):
        """Other heads share the key, so the query takes the whole factor."""
        rows_by_head(self.q).mul_(factors)


class LatentAttention(nn.Module):
    """MLA. Each head's key comes from a small latent, and ends in a rotated part that all share."""

    def __init__(self, latent=24):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * (HEAD_DIM + ROPE_DIM), bias=False)
        self.down = nn.Sequential(nn.Linear(WIDTH, latent, bias=False), nn.RMSNorm(latent))
        self.kv = nn.Linear(latent, HEADS * 2 * HEAD_DIM, bias=False)
        self.k_rope = nn.Linear(WIDTH, ROPE_DIM, bias=False)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)

    def forward(self, x):
        q, q_rope = by_head(self.q(x), HEADS).split([HEAD_DIM, ROPE_DIM], -1)
        k, v = by_head(self.kv(self.down(x)), HEADS).chunk(2, -1)
        q_rope, k_rope = rotated(q_rope, by_head(self.k_rope(x), 1))
        q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand_as(q_rope)], -1)
        return self.out(attend(q, k, v))

    def clip(self, factors):
        """A head's own parts of q and k share the factor. The shared part of k is left alone."""
        rows_by_head(self.q)[:, :HEAD_DIM].mul_(factors.sqrt())
        rows_by_head(self.kv)[:, :HEAD_DIM].mul_(factors.sqrt())
        rows_by_head(self.q)[:, HEAD_DIM:].mul_(factors)


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH), attention
        up, down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


@torch.no_grad()
def qk_clip(model, record, threshold):
    for name, heads in record.layers.items():
        factors = threshold / torch.from_numpy(heads.max_logit).clamp(min=threshold)
        model.get_submodule(name).clip(factors[:, None, None])


def train(attention, threshold, steps, rate):
    """Each step's largest logit, and its loss. A threshold of None clips nothing."""
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(attention()) for _ in range(LAYERS)))
    model = nn.Sequential(
        nn.Embedding(256, WIDTH), blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)
    )
    matrices = [weight for weight in blocks.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight not in set(matrices)]
    muon = torch.optim.Muon(matrices, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, rate)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, TOKENS + 1, 1)
    logits, losses = [], []
    with qknorm.monitor(model, optimizer=[muon, adamw], threshold=None) as m:
        for _ in range(steps):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            muon.step()
            adamw.step()
            model.zero_grad()
            if threshold is not None:
                qk_clip(model, m.records.pop(), threshold)
            logits.append(m.scalars()["qknorm/max_logit"])
            losses.append(loss.item())
    return torch.tensor(logits), torch.tensor(losses)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=0.06, help="the learning rate")
    parser.add_argument("--threshold", type=float, default=20.0)
    args = parser.parse_args(argv)
    for attention in (GroupedAttention, LatentAttention):
        for threshold in (None, args.threshold):
            logits, losses = train(attention, threshold, args.steps, args.rate)
            print(
                f"{attention.__name__}, {'with' if threshold else 'without'} the clip: "
                f"largest logit {logits.max():,.0f}, final loss {losses[-50:].mean():.2f}"
            )


if __name__ == "__main__":
    main()
