"""What the user told `open_corpus` about the files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    dtype: np.dtype[Any] | None = None
    column: str | None = None
    mask: str | tuple[str, ...] | Literal[False] | None = None
    document_index: bool | str = True
    cache_dir: Path | None = None
    check_dtype: bool = True
    check_files: bool = True
    vocab_size: int | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None
