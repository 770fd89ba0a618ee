"""A faster forward pass for DINOv2's transformer blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_MAX_ATTENTION_SCORES = 1 << 21  # computed at once; they fit in a CPU's cache


class FusedTransformerBlock(nn.Module):
    """timm's `Block` with no dropout, in which LayerScale is fused into the residual addition."""

    norm1: Any
    attn: Any
    ls1: Any
    norm2: Any
    mlp: Any
    ls2: Any

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.addcmul(_compute_attention(self.attn, self.norm1(tokens)), self.ls1.gamma)
        return tokens.addcmul(self.mlp(self.norm2(tokens)), self.ls2.gamma)


def _compute_attention(attention: Any, tokens: Tensor) -> Tensor:
    query, key, value = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    if tokens.is_cpu and query.dtype == torch.bfloat16 and not torch.compiler.is_compiling():
        # In bf16 on a CPU, matrix products take half the time of torch's fused kernel.
        output = _compute_chunked_attention(query, key, value, attention.scale)
    else:
        output = scaled_dot_product_attention(query, key, value)
    return attention.proj(output.transpose(1, 2).flatten(2))


def _compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention over (N, heads, tokens, channels) tensors, a few heads at a time."""
    heads_per_chunk = max(_MAX_ATTENTION_SCORES // query.shape[2] ** 2, 1)
    chunks = [tensor.flatten(0, 1).split(heads_per_chunk) for tensor in (query, key, value)]
    outputs = [
        ((query_chunk * scale) @ key_chunk.mT).softmax(2) @ value_chunk
        for query_chunk, key_chunk, value_chunk in zip(*chunks, strict=True)
    ]
    return torch.cat(outputs).unflatten(0, query.shape[:2])
