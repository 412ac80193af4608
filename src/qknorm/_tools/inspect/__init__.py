"""What a checkpoint's QK-norm weights say, read without loading the model."""

from typing import Any

from .checkpoint import read_checkpoint
from .report import Inspection, report_on

__all__ = ["inspect"]


def inspect(path: Any, *, against: Any = None) -> Inspection:
    """Report each layer's multipliers and the bound that they put on its attention logits.

    Only headers and norm weights are read.

    Args:
        path: A checkpoint folder, a safetensors file or shard index, or a GGUF file. A string
            that names nothing on disk may be a hub name: `"owner/model"` or `"owner/model/file"`.
            Or a live PyTorch model.
        against: A second checkpoint, such as a conversion of the first, to compare with.

    Returns:
        A report with `layers`, `warnings` and `differences`. Print it to see the table.

    Raises:
        ValueError: A file is cut off, missing from its set, a pickle or a Git LFS pointer. Or
            neither checkpoint has QK-norm weights to compare.
        OSError: A file cannot be read, or the hub cannot be reached.
    """
    first = read_checkpoint("path", path)
    return report_on(first, None if against is None else read_checkpoint("against", against))
