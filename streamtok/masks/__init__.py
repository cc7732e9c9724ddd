"""What keeps attention inside documents: segments, and the forms that kernels want them in."""

from streamtok.masks.attention import attention_mask, flex_block_mask, flex_mask
from streamtok.masks.segments import varlen

__all__ = ["attention_mask", "flex_block_mask", "flex_mask", "varlen"]
