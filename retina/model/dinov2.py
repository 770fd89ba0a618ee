"""DINOv2 (Oquab et al., 2023) supplies semantic features at stride 16; the ResNet supplies high-resolution ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from retina.model.pretrained.backbones import create_dinov2, get_dinov2_name, get_pixel_statistics
from retina.structures.image_sizes import ceil_divide
from retina.structures.model_spec import Architecture

DINOV2_LEVEL = 4
DINOV2_STRIDE = 2**DINOV2_LEVEL  # it was trained on patches of 14 pixels; timm resamples the patch embedding
# Attention is quadratic, so an image with more patches on a side is partitioned into equal windows.
_MAX_WINDOW_SIZE = 48
MAX_SINGLE_WINDOW_INPUT_SIZE = _MAX_WINDOW_SIZE * DINOV2_STRIDE
_POSITION_GRID_SIZE = 37  # the side of the pretrained position embedding, in patches


class Dinov2(nn.Module):
    """Maps the backbone's (N, 3, H, W) input to the concatenated outputs of three blocks, at stride 16."""

    input_scale: Tensor
    input_offset: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool) -> None:
        super().__init__()
        self.body: Any = create_dinov2(architecture.dinov2, pretrained, DINOV2_STRIDE, _POSITION_GRID_SIZE)
        self.output_block_indices = [len(self.body.blocks) * quarters // 4 - 1 for quarters in (2, 3, 4)]
        self.out_channels = len(self.output_block_indices) * self.body.embed_dim
        # The input is normalized for the convolutional body, whose pixel statistics may differ from DINOv2's.
        body_mean, body_std = torch.tensor(get_pixel_statistics(architecture.backbone))[..., None, None]
        mean, std = torch.tensor(get_pixel_statistics(get_dinov2_name(architecture.dinov2)))[..., None, None]
        self.register_buffer("input_scale", body_std / std, persistent=False)
        self.register_buffer("input_offset", (body_mean - mean) / std, persistent=False)

    def freeze(self, frozen_stride: int) -> None:
        """Freezes nothing at `frozen_stride=0`, all from 16 up, and otherwise all but the last third of the blocks."""
        self.requires_grad_(frozen_stride == 0)
        if frozen_stride < DINOV2_STRIDE:
            self.body.blocks[len(self.body.blocks) * 2 // 3 :].requires_grad_()

    def forward(self, images: Tensor) -> Tensor:
        patches = self.body.patch_embed.proj(images * self.input_scale + self.input_offset).permute(0, 2, 3, 1)
        batch_size, height, width, channels = patches.shape
        row_count = ceil_divide(height, _MAX_WINDOW_SIZE)
        column_count = ceil_divide(width, _MAX_WINDOW_SIZE)
        window_height = ceil_divide(height, row_count)
        window_width = ceil_divide(width, column_count)
        padded_height = row_count * window_height
        padded_width = column_count * window_width

        patches = pad(patches, (0, 0, 0, padded_width - width, 0, padded_height - height))
        windows = patches.reshape(batch_size, row_count, window_height, column_count, window_width, channels)
        window_count = batch_size * row_count * column_count
        windows = windows.transpose(2, 3).reshape(window_count, window_height, window_width, channels)
        tokens = self._encode_windows(windows)
        windows = tokens.reshape(batch_size, row_count, column_count, window_height, window_width, self.out_channels)
        features = windows.transpose(2, 3).reshape(batch_size, padded_height, padded_width, self.out_channels)
        return features[:, :height, :width].permute(0, 3, 1, 2).to(patches.dtype)

    def _encode_windows(self, windows: Tensor) -> Tensor:
        """Maps (windows, height, width, channels) patch embeddings to (windows, patches, `out_channels`)."""
        body = self.body
        positions = body.pos_embed.unflatten(1, (_POSITION_GRID_SIZE, _POSITION_GRID_SIZE)).permute(0, 3, 1, 2)
        positions = interpolate(positions, windows.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)
        prefix_tokens = torch.cat([body.cls_token, body.reg_token], 1).expand(windows.shape[0], -1, -1)
        tokens = torch.cat([prefix_tokens, (windows + positions).flatten(1, 2)], 1)
        outputs = []
        for index, block in enumerate(body.blocks):
            tokens = block(tokens)
            if index in self.output_block_indices:
                outputs.append(body.norm(tokens[:, prefix_tokens.shape[1] :]))
        return torch.cat(outputs, 2)
