"""A light model's head: a U-Net whose lowest level is the predictor."""

import torch.nn.functional as F
from torch import Tensor, nn

from runtime.kernels.layout import PATCH
from runtime.model.config import ModelConfig
from runtime.model.head import Unit, Up, join_channels
from runtime.model.layers import TubeletwiseModule
from runtime.model.observer import VIEWS
from runtime.model.steadying import steadying_for

_CELL = 4  # the finest level has a cell for this many pixels each way


class LightHead(TubeletwiseModule):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.observer
        fine, middle, coarse = config.observer.head_widths
        self.side = config.grid_side
        self.stem = Unit(24 + 2 * _CELL**2 + 2 * VIEWS, fine)
        self.down1 = Unit(fine, middle, stride=2)
        self.down2 = Unit(middle, coarse, stride=2)
        self.observed = nn.Linear(config.observer.width, coarse)
        self.up1, self.up2 = Up(config.predictor.width, coarse), Up(coarse, middle)
        self.up3 = Up(middle, fine)
        self.coarse = nn.ModuleList(Unit(coarse, coarse) for _ in range(3))
        self.middle = nn.ModuleList(Unit(middle, middle, dilation) for dilation in (2, 1))
        self.fine = nn.ModuleList(Unit(fine, fine, dilation) for dilation in (2, 1))
        self.base = nn.Conv2d(fine, 2, 1)
        self.out = nn.Conv2d(fine, 2 * _CELL**2, 3, padding=1)
        self.steadying = steadying_for(config)

    def forward(
        self, features: Tensor, predicted: Tensor, pixels: Tensor, mask: Tensor, views: Tensor
    ) -> Tensor:
        """fp32 logits [B x tubelets, 2, S, S]. `Observed` describes the features and the views.

        predicted is [B, N, P], pixels [B, 4 N, 1536], and mask [B, frames, S, S].
        """
        frames, mask = mask.shape[1], mask.flatten(0, 1).unflatten(0, (-1, 2))
        tokens = self.side**2
        features, pixels = (x.reshape(-1, 4 * tokens, x.shape[-1]) for x in (features, pixels))
        predicted = predicted.reshape(-1, tokens, predicted.shape[-1])
        inputs = features, predicted, pixels, mask, views.flatten(0, 1)
        logits = self.map_chunks(self._compute_logits, *inputs)
        return self.steadying(logits, mask, frames) if self.steadying else logits

    def _compute_logits(
        self, features: Tensor, predicted: Tensor, pixels: Tensor, mask: Tensor, views: Tensor
    ) -> Tensor:
        return self.logits(self.decode(features, predicted, self.colours(pixels), mask, views))[0]

    def colours(self, pixels: Tensor) -> Tensor:
        """Rows -> both frames at half the crop's size, in cells: [tubelets, 24, S / 4, S / 4]."""
        cells, side = PATCH // _CELL, 2 * self.side
        x = F.avg_pool2d(pixels.reshape(-1, 6, PATCH, PATCH), 2)
        x = x.view(-1, side, 6, cells, 2, cells, 2).permute(0, 3, 1, 5, 2, 4, 6)
        return x.reshape(-1, side * cells, side * cells, 24).permute(0, 3, 1, 2)

    def decode(
        self, features: Tensor, predicted: Tensor, colours: Tensor, mask: Tensor, views: Tensor
    ) -> Tensor:
        def image(tokens: Tensor, side: int) -> Tensor:
            return tokens.reshape(-1, side, side, tokens.shape[-1]).permute(0, 3, 1, 2)

        elsewhere = views - F.avg_pool2d(mask, _CELL).mean(1, keepdim=True)
        planes = join_channels(colours, F.pixel_unshuffle(mask, _CELL), views, elsewhere)
        fine = self.stem(planes)
        middle = self.down1(fine)
        x = self.down2(middle) + image(self.observed(features), 2 * self.side)
        x = _residual(self.coarse, x + self.up1(image(predicted, self.side)))
        x = _residual(self.middle, middle + self.up2(x))
        return _residual(self.fine, fine + self.up3(x))

    def logits(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """For each pixel, and for each cell."""
        base = self.base(cells).float()
        smooth = F.interpolate(base, scale_factor=_CELL, mode="bilinear")
        return smooth + F.pixel_shuffle(self.out(cells), _CELL).float(), base


def _residual(units: nn.ModuleList, x: Tensor) -> Tensor:
    for unit in units:
        x = x + unit(x)
    return x
