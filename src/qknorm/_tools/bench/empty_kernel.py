"""The least that a Triton launch can be, with the arguments that any kernel for q and k needs."""

import triton
import triton.language as tl


@triton.jit
def empty(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, n: int, block: tl.constexpr
) -> None:
    pass
