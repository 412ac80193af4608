"""The names that models give to the parts of the stage. No family is known by name."""

import re

_NORM = (
    r"(?:(?:img|txt)_attn_)?(?:{0})_?(?:layer_?|rms_?)?(?:norm|ln)|(?:norm|ln)_(?:added_)?(?:{0})"
)
QUERY_NORM = re.compile(_NORM.format("q|query|qk"))
KEY_NORM = re.compile(_NORM.format("k|key"))

ROPE = re.compile("[Rr]otary|Ro[Pp][Ee]|(?<![A-Za-z])(rope|rot_emb)")
"""Finds the function that rotates, and the class of the module that makes its tables."""

TABLES = re.compile(rf"{ROPE.pattern}|^position_embeddings$|^freqs|rotat|(^|_)(cos|sin)(_|$)")
"""Finds the arguments that bring a layer its tables, and other signs that it has RoPE."""

CONTEXT = re.compile("(encoder_hidden|cross_attention|context_hidden|key_value)_states|context")


def is_norm_name(name: str) -> bool:
    return bool(QUERY_NORM.fullmatch(name) or KEY_NORM.fullmatch(name))
