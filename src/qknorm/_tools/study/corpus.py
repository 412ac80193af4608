"""The bytes to train on."""

import hashlib
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any

from ..._util.texts import read_text

_MIN_BYTES = 10_000
_MAX_BYTES = 256 << 20


class Corpus:
    """A text as UTF-8, whose last tenth is held out. Without a path, the standard library."""

    def __init__(self, path: Path | None) -> None:
        name = f"the standard library of Python {platform.python_version()}"
        name = name if path is None else path.name
        data = (_standard_library() if path is None else read_text(path, _MAX_BYTES)).encode()
        if len(data) < _MIN_BYTES:
            raise ValueError(
                f"{path or name} has {len(data):,} bytes of text, but the study needs a text "
                f"file with at least {_MIN_BYTES:,}"
            )
        cut = len(data) - len(data) // 10
        self.training, self.held_out = data[:cut], data[cut:]
        self.about: dict[str, Any] = {
            "name": name,
            "bytes": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
        }


def _standard_library() -> str:
    """The single-file modules. Folders hold site-packages, and tests that some installs omit."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda file: file.name)
    return "".join(f.read_text("utf-8") for f in files if f.stem in sys.stdlib_module_names)
