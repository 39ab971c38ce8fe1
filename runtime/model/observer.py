"""A light model's eyes: an image encoder on one frame of each tubelet, beside the visible masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.kernels.layout import PATCH
from runtime.model.block import Block, RowGroup, RowLayout
from runtime.model.config import ENCODER_HEAD_SIZE, ModelConfig, ObserverConfig
from runtime.model.layers import LinearGelu, TubeletwiseModule

VIEWS = 4
_NEAR, _FAR = 3.0, 12.0  # frames


class Observed(NamedTuple):
    features: Tensor  # [B, 4 N, width], for each patch of the crop
    hints: Tensor  # [B, N, P], added to the predictor's tokens
    views: Tensor  # [B, tubelets, VIEWS, S / 4, S / 4]: see `other_views`


def other_views(half: Tensor) -> Tensor:
    """What the window's visible masks [B, frames, S / 2, S / 2] say about each tubelet.

    Crops follow the whole object, so its masks lie on each other. The planes are the mean of those
    nearby, of the largest before and after, and the union of all.
    """
    masks = F.avg_pool2d(half.float(), 2)
    time = torch.arange(masks.shape[1], dtype=torch.float32, device=half.device)
    ahead = time - (time[::2, None] + 0.5)  # [tubelets, frames]
    area = masks.mean((2, 3))[:, None]
    largest = (area / (area.amax(2, keepdim=True) + 1e-6)) ** 4 * (-ahead.abs() / _FAR).exp()
    nearby = (area > 0) * (-0.5 * (ahead / _NEAR) ** 2).exp()
    weights = torch.stack([nearby, largest * (ahead < 1), largest * (ahead > -1)], dim=2)
    weights = (weights / (weights.sum(3, keepdim=True) + 1e-9)).flatten(1, 2)
    means = (weights @ masks.flatten(2)).view(masks.shape[0], -1, 3, *masks.shape[2:])
    union = masks.amax(1)[:, None, None].expand_as(means[:, :, :1])
    return torch.cat([means, union], dim=2).to(half.dtype)


class ImageEncoder(TubeletwiseModule):
    """DINOv2, with its layer scales and its resizing folded into the weights."""

    def __init__(self, config: ObserverConfig, patches: int) -> None:
        super().__init__()
        width, self.levels = config.stack.width, config.levels
        self.prompted_from = config.prompted_from
        self.embed = nn.Linear(3 * PATCH**2, width)
        self.places = nn.Parameter(torch.zeros(1 + patches, width))  # the first is the class token
        self.blocks = nn.ModuleList(
            Block(config.stack, ENCODER_HEAD_SIZE) for _ in range(config.stack.depth)
        )

    def forward(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Rows [B, n, 1536] -> their first frames' features [B, n, levels x width].

        Prompts, [tubelets, patches, width], are added to the patches on the way.
        """
        patches = len(self.places) - 1
        first = pixels.reshape(-1, patches, 3, 2, PATCH**2)[:, :, :, 0]
        inputs = (first,) if prompts is None else (first, prompts)
        return self.map_chunks(self._encode_frames, *inputs).reshape(*pixels.shape[:2], -1)

    def _encode_frames(self, first: Tensor, prompts: Tensor | None = None) -> Tensor:
        first, patches = first.flatten(2), len(self.places) - 1
        update = (F.pad(self.embed(first), (0, 0, 1, 0)) + self.places).flatten(0, 1)[None]
        layout = RowLayout(None, [RowGroup(first.shape[0], 1 + patches)])
        stream, levels = torch.zeros_like(update, dtype=torch.float32), []
        for index, block in enumerate(self.blocks):
            if prompts is not None and index == self.prompted_from:
                update = update + F.pad(prompts, (0, 0, 1, 0)).flatten(0, 1)[None]
            stream, update = block(stream, update, layout)
            if index in self.levels:
                level = F.layer_norm(stream + update.float(), update.shape[-1:]).to(update.dtype)
                levels.append(level.view(first.shape[0], 1 + patches, -1)[:, 1:])
        return torch.cat(levels, dim=-1)


class Observer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.observer
        observer, self.side = config.observer, config.grid_side
        self.image = ImageEncoder(observer, 4 * self.side**2)
        masks = 2 * (PATCH // 2) ** 2 + VIEWS * (PATCH // 4) ** 2  # the values in a patch
        prompted = observer.prompted_from is not None
        self.prompt = nn.Linear(masks, observer.stack.width) if prompted else None
        self.reduce = LinearGelu(len(observer.levels) * observer.stack.width, observer.width)
        self.hint = nn.Linear(4 * (observer.width + masks), config.predictor.width)

    def forward(self, pixels: Tensor, half: Tensor, views: Tensor | None = None) -> Observed:
        """Rows [B, 4 N, 1536] of the crop, and visible masks [B, frames, S / 2, S / 2].

        Where these are only some of a window's frames, `views` come from all of it.
        """
        views = other_views(half) if views is None else views
        prompts = self.prompt(_in_squares(half, views, 2 * self.side)) if self.prompt else None
        features = self.reduce(self.image(pixels, prompts))
        fours = features.view(-1, 2, self.side, 2 * features.shape[-1]).transpose(1, 2)
        parts = fours, _in_squares(half, views, self.side)
        by_token = [x.reshape(features.shape[0], features.shape[1] // 4, -1) for x in parts]
        return Observed(features, self.hint(torch.cat(by_token, dim=-1)), views)


def _in_squares(half: Tensor, views: Tensor, side: int) -> Tensor:
    """[tubelets, side x side, values]: what both hold in each square of a grid over the crop."""
    parts = []
    for planes, count in ((half, 2), (views, VIEWS)):
        size = planes.shape[-1] // side
        squares = planes.reshape(-1, count, side, size, side, size).permute(0, 2, 4, 1, 3, 5)
        parts.append(squares.reshape(-1, side * side, count * size * size))
    return torch.cat(parts, dim=-1)
