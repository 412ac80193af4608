"""Inputs on which each fault leaves a mark of its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._spec.presets import preset
from ..._spec.settings import Array, LayerConfig, check_config
from ..._spec.validate import FLOATS
from ..._util.dtypes import numpy_dtype
from ..._util.values import choice, flag

# The first row repeats one token: at rising positions, which shows RoPE's frequencies, and then at
# position 0 in falling sizes, which shows eps. Probe files rely on this layout.
RISING_POSITIONS = (0, 1, 4, 16, 64, 256, 1024, 4096, 16384)
FALLING_SIZES = (2.0**8, 2.0**-4, 2.0**-7, 2.0**-10, 2.0**-13, 2.0**-17)
REPEATED_TOKENS = len(RISING_POSITIONS) + len(FALLING_SIZES)
# The second row is random. Neither 16-bit float holds its last positions, and all of them fit the
# shortest context of a Gemma 3 model.
_SCATTERED_POSITIONS = (3, 2, 5, 7, 11, 23, 47, 101, 255, 601, 1499, 3001, 8190, 8191, 32071)
NEAR_CONTEXT = max(_SCATTERED_POSITIONS) + 1
_FAR_TOKENS = [5, 7, 9]  # of that row, move out to where a longer context reaches


@dataclass(frozen=True, eq=False)
class Probe:
    """Floats are held as float32, with values that `dtype` holds exactly."""

    config: LayerConfig
    dtype: str
    scaled: bool
    arrays: dict[str, Array]  # q, k and positions, and q_weight and k_weight if the norm has any


def rounded(x: Array, dtype: str) -> Array:
    """The nearest values of `dtype`, as float64."""
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(numpy_dtype(dtype)).astype(np.float64)


def make_probe(
    config: LayerConfig, dtype: Any, scaled: bool, context: int | None = None, weights: bool = True
) -> Probe:
    """Positions stay below `context`, which by default is Gemma 3's."""
    config, dtype, scaled = check_config(config), _dtype_name(dtype), flag("scaled", scaled)
    generator, d = np.random.default_rng(0), config.head_dim
    # With a length of its own, the token axis cannot pass for another.
    other_axes = {config.num_heads, config.num_kv_heads, d}
    tokens = min(set(range(REPEATED_TOKENS, REPEATED_TOKENS + 4)) - other_axes)
    positions = np.zeros((2, tokens), np.int32)
    positions[0, : len(RISING_POSITIONS)] = RISING_POSITIONS
    positions[1, : len(_SCATTERED_POSITIONS)] = _SCATTERED_POSITIONS
    context = min(context or _gemma_context(config), 2**31 - 1)
    if context > NEAR_CONTEXT:
        positions[1, _FAR_TOKENS] = context // 3, context * 3 // 4 - 7, context - 1
    positions = np.minimum(positions, context - 1)
    if config.rope and config.rope.axes:  # the first row is text, and the second an image's
        rows = [np.roll(positions[1], axis) for axis in range(max(config.rope.axes) + 1)]
        positions = np.array([(positions[0], row) for row in rows])
    arrays = {}
    for side, heads in (("q", config.num_heads), ("k", config.num_kv_heads)):
        # No element is small enough to hide an error. Heads have a mean, and differ in size, as do
        # runs of them.
        shape = (2, tokens, heads, d)
        x = generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1], shape, p=[0.3, 0.7])
        x *= (np.resize([1.0, 0.6, 1.4], heads) * np.geomspace(1, 0.5, heads))[:, None]
        x[0, :REPEATED_TOKENS] = x[0, 0]
        x[0, len(RISING_POSITIONS) : REPEATED_TOKENS] *= np.array(FALLING_SIZES)[:, None, None]
        arrays[side] = x
        if config.norm and weights:
            size = d if config.norm.extent == "head" else heads * d
            multiplier = generator.permutation(np.linspace(0.5, 1.75, size))
            # Steps of 1/128 are exact in both 16-bit floats, in which a port may hold its weights.
            weight = multiplier - config.norm.weight_offset
            arrays[f"{side}_weight"] = np.round(weight * 128) / 128
    arrays = {name: rounded(x, dtype).astype(np.float32) for name, x in arrays.items()}
    return Probe(config, dtype, scaled, arrays | {"positions": positions})


def _gemma_context(config: LayerConfig) -> int:
    return 32_768 if config in (*preset("gemma3-270m"), *preset("gemma3-1b")) else 131_072


def _dtype_name(dtype: Any) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return choice("dtype", name, FLOATS)
