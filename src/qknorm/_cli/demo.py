"""Run the op on real activations: what it does to attention, its error and its speed."""

import argparse

from .._tools.demo import PINNED, SOFT_CAP, Demo
from .._tools.machine import describe_machine
from .terminal import duration, say, show_table

_EXPLANATION = """\
input    x10 multiplies the queries and keys by 10, as they can grow in training.
control  What holds the logits down: nothing, Gemma 2's soft-cap, which is
         {cap:g} * tanh(logit / {cap:g}), or Gemma 3's QK-norm, with its weights at zero.
entropy  How widely a query spreads its attention, on average: 0 is all on one key.
pinned   The share of the keys that a query sees whose logit is past +-{pinned:g}.

With no norm, logits grow with the input's square and attention collapses onto one key.
The soft-cap's entropy only looks healthy: keys pinned at the cap tie, however they ranked.
QK-norm does not move. It makes each head sqrt({d}) long and the query scale is 1/sqrt({d}),
so no logit can pass sqrt({d}) = {bound:g}.
"""


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def run(args: argparse.Namespace) -> None:
    demo, machine = Demo(), describe_machine()
    say(f"Queries and keys of layer {demo.layer} of SmolLM2-135M-Instruct, reading the Gettysburg")
    say(f"Address: {demo.tokens} tokens, {demo.heads} heads of {demo.head_dim} channels.")
    rows = [
        (f"x{growth}", control, f"{top:,.1f}", f"{entropy:.3f}", _percent(pinned))
        for growth, control, top, entropy, pinned in demo.attention()
    ]
    show_table(["input", "control", "largest logit", "entropy (nats)", "pinned"], rows, 2)
    d = demo.head_dim
    print(_EXPLANATION.format(cap=SOFT_CAP, pinned=PINNED, d=d, bound=demo.scale * d))
    say(f"Error against the float64 reference: {demo.error():.1e} (float32 may reach 2e-06)")
    say(f"Instruction set: {machine['instruction_set']}; threads: {machine['threads']}")
    seconds = demo.seconds()
    show_table(
        ["", "time", "over a copy"],
        [(name, duration(t), f"{t / seconds['a copy']:.1f}x") for name, t in seconds.items()],
        text_columns=1,
    )
