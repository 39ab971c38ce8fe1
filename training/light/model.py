"""A light model as it is trained: on a subset of each window's tubelets, with auxiliary heads."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.kernels.crop import tubelet_rows
from runtime.kernels.select import keep_flags
from runtime.model.block import joined
from runtime.model.config import ModelConfig
from runtime.model.encoder import Tokens
from runtime.model.light_head import LightHead
from runtime.model.network import build_network
from training.light.batch import Batch
from training.light.fast_layers import compile_on_gpu, speed_up
from training.light.weights import AUXILIARY_HEADS, State


class Logits(NamedTuple):
    final: Tensor  # [frames, S, S]; the others are at a quarter of that size
    base: Tensor
    probe: Tensor  # read straight from the predictor
    occluders: Tensor


@compile_on_gpu
def _build_rows(colors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[frames, S, S, 3] -> the normalized rows [1, n, 1536] at full and at half resolution."""
    planes = colors.permute(0, 3, 1, 2).float()
    full, half = (tubelet_rows(x[None]).to(dtype) for x in (planes, F.avg_pool2d(planes, 2)))
    return full, half


class TrainableModel(nn.Module):
    """All weights are trained, except those of the image encoder before the mask prompt.

    The parameters are fp32, and matmuls run in `dtype`. `state` may omit the auxiliary heads.
    """

    def __init__(
        self, config: ModelConfig, state: State, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        auxiliary = {name: x for name, x in state.items() if name.startswith(AUXILIARY_HEADS)}
        network = build_network(config, (x for x in state.items() if x[0] not in auxiliary))
        assert network.observer and config.observer and isinstance(network.head, LightHead)
        self.config, self.dtype, self.mask_token = config, dtype, network.mask_token
        self.observer, self.encoder = network.observer, network.encoder
        self.predictor, self.head = network.predictor, network.head
        # These two only give the layers below them more to learn from. The runtime omits them.
        self.probe = nn.Linear(config.predictor.width, 2 * 8 * 8)
        self.occluders = nn.Conv2d(config.observer.head_widths[0], 2, 1)
        for layer in (self.probe, self.occluders):
            nn.init.zeros_(layer.weight)  # or their noise would disturb a fitted model
            nn.init.constant_(layer.get_parameter("bias"), -2.0)
        self.load_state_dict(auxiliary, strict=False)
        self.requires_grad_(True)
        self.observer.image.requires_grad_(False)
        self.observer.image.blocks[config.observer.prompted_from :].requires_grad_(True)
        self.to(device)
        speed_up(self, dtype, device)

    def forward(self, batch: Batch) -> Logits:
        device, side = self.mask_token.device, self.config.grid_side
        pixels, context_rows = _build_rows(batch.get_frames("colours"), self.dtype)
        mask, half, views = (batch.tensors[x].to(self.dtype) for x in ("visible", "half", "views"))
        is_bf16 = self.dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16, cache_enabled=False):
            features, hints, _ = self.observer(pixels, half, views)
            predicted = self._predict(batch, context_rows[0], hints)
            cells = self.head.decode(features, predicted, self.head.colours(pixels), mask, views)
            probe = self.probe(predicted).view(-1, side, side, 2 * 8 * 8).permute(0, 3, 1, 2)
            planes = *self.head.logits(cells), F.pixel_shuffle(probe, 8), self.occluders(cells)
        return Logits(*(x.flatten(0, 1).float() for x in planes))

    def _predict(self, batch: Batch, context_rows: Tensor, hints: Tensor) -> Tensor:
        shapes = [(len([*group]), length) for length, group in groupby(batch.lengths)]
        tokens = self.config.grid_side**2

        def split_by_length(x: Tensor, stride: int = tokens) -> list[Tensor]:
            """[stride x tubelets, ...] -> [examples, stride x length] for each run of lengths."""
            parts = x.split_with_sizes([count * length * stride for count, length in shapes])
            return [part.unflatten(0, (n, -1)) for part, (n, _) in zip(parts, shapes, strict=True)]

        first = batch.tensors["tubelets"][:, None] * tokens
        positions = split_by_length((first + torch.arange(tokens, device=first.device)).flatten())
        masks = split_by_length(batch.get_frames("visible"), 2)
        kept = [keep_flags(x, self.config.pitch) for x in masks]
        # Dropped tokens are encoded too, masked out of attention, so that no shape varies.
        groups = zip(split_by_length(context_rows), positions, kept, strict=True)
        encoded = self.encoder.features(*(Tokens(*x, is_context=True) for x in groups))
        context = self.encoder.bridge(joined(encoded))
        grid = torch.where(joined(kept)[..., None], context, self.mask_token.to(self.dtype)) + hints
        return joined(self.predictor.at_places(split_by_length(grid[0]), positions))
