"""A small GPT that the examples train."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class TinyGPT(nn.Module):
    def __init__(
        self, vocab_size: int, max_len: int, *, width: int = 64, layers: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_len, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(
        self,
        inputs: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Return `[B, T, vocab_size]` logits for `[B, T]` tokens.

        `attention_mask` is `[B, 1, T, T]`, boolean or additive, and replaces the causal mask.
        """
        if position_ids is None:
            position_ids = torch.arange(inputs.shape[1], device=inputs.device)
        hidden = self.tokens(inputs) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, attention_mask)
        return self.head(self.norm(hidden))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (
            self.qkv(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def next_token_loss(logits: Tensor, targets: Tensor, loss_mask: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy over the targets that count."""
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    if loss_mask is None:
        return losses.mean()
    return (losses * loss_mask.flatten()).sum() / loss_mask.sum().clamp(min=1)
