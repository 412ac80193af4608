"""Train a small GPT at too high a rate, without QK-norm and with it, and log its attention.

    python examples/watch_logits.py
    qknorm plot no-norm.jsonl qk-norm.jsonl --plot monitor.png

The model learns to predict the next byte of Python's built-in help.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import qknorm

LAYERS, WIDTH, HEADS, TOKENS, BATCH = 4, 64, 4, 64, 8


class Attention(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.qk_norm = qk_norm
        if qk_norm:
            self.q_weight = nn.Parameter(torch.zeros(WIDTH // HEADS))
            self.k_weight = nn.Parameter(torch.zeros(WIDTH // HEADS))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        if self.qk_norm:
            q, k = qknorm.qk_norm(q, k, self.q_weight, self.k_weight)
        y = scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(qk_norm)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.embed, self.places = nn.Embedding(256, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(Block(qk_norm) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.places.weight))


def train(qk_norm, steps, rate, log):
    """The mean loss of the last steps."""
    torch.manual_seed(0)
    model = GPT(qk_norm)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95), fused=True)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, TOKENS + 1, 1)
    losses = []
    with qknorm.monitor(model, optimizer=optimizer, every=5, log=log):
        for _ in range(steps):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return torch.tensor(losses[-50:]).mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rate", type=float, default=0.03, help="the learning rate")
    args = parser.parse_args(argv)
    logs = {False: Path("no-norm.jsonl"), True: Path("qk-norm.jsonl")}
    if any(log.exists() for log in logs.values()):
        parser.error("the logs of an earlier run are here, and would be added to: move them first")
    for qk_norm, log in logs.items():
        print(f"{log}: final loss {train(qk_norm, args.steps, args.rate, log):.2f}")


if __name__ == "__main__":
    main()
