"""The ways in which transformers' families spell the stage. No family is known by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

QUERY_NORM_NAMES = ("q_norm", "q_layernorm", "query_layernorm", "q_layer_norm", "qk_norm")
NORM_NAMES = (*QUERY_NORM_NAMES, "k_norm", "k_layernorm", "key_layernorm", "k_layer_norm")
EPS_NAMES = ("eps", "variance_epsilon")

ROPE_NAME = re.compile("[Rr]otary|Ro[Pp][Ee]|(?<![A-Za-z])rope")
"""Finds the function that rotates, and the class of the module that makes its tables."""

TABLES_ARGUMENT = "position_embeddings"
CONTEXT_ARGUMENTS = ("encoder_hidden_states", "cross_attention_states", "context_hidden_states")


@dataclass(frozen=True)
class Rotation:
    """Where a family's tables hold each pair's angle, and which channels make a pair."""

    columns: Literal["first half", "even", "complex"]
    interleaved: bool
    backwards: bool = False

    def cos_sin(self, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if self.columns == "complex":
            return tables[0].real, tables[0].imag
        cos, sin = tables[:2]
        columns = slice(0, None, 2) if self.columns == "even" else slice(cos.shape[-1] // 2)
        return cos[..., columns], -sin[..., columns] if self.backwards else sin[..., columns]


ROTATIONS = (
    Rotation("first half", interleaved=False),  # Gemma 3, Qwen3 and most others
    Rotation("even", interleaved=True),  # Cohere
    Rotation("first half", interleaved=True),  # PE Audio
    Rotation("complex", interleaved=True),  # Llama 4
    Rotation("first half", interleaved=False, backwards=True),  # nanochat
)
