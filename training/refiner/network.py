"""The PyTorch reference implementation of csrc/tracking/refiner.cpp."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

_INPUT_CHANNELS, _FINE_CHANNELS, _COARSE_CHANNELS = 16, 16, 32


class RefinerNetwork(nn.Module):
    """A two-level residual CNN. The native code relies on the order of its parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(_INPUT_CHANNELS, _FINE_CHANNELS, 2, 2)
        self.encoder_block = nn.Conv2d(_FINE_CHANNELS, _FINE_CHANNELS, 3, padding=1)
        self.down = nn.Conv2d(_FINE_CHANNELS, _COARSE_CHANNELS, 3, 2, padding=1)
        self.local_block = nn.Conv2d(_COARSE_CHANNELS, _COARSE_CHANNELS, 3, padding=1)
        self.global_block = nn.Conv2d(_COARSE_CHANNELS, _COARSE_CHANNELS, 1)
        self.dilated_block = nn.Conv2d(_COARSE_CHANNELS, _COARSE_CHANNELS, 3, padding=2, dilation=2)
        self.up = nn.Conv2d(_COARSE_CHANNELS, 4 * _FINE_CHANNELS, 1)
        self.decoder_block = nn.Conv2d(_FINE_CHANNELS, _FINE_CHANNELS, 3, padding=1)
        self.head = nn.Conv2d(_FINE_CHANNELS, 4, 1)

    def forward(self, planes: Tensor) -> Tensor:
        """Map `planes` [N, 16, 32, 32] to mask logits [N, 32, 32]."""
        fine = F.relu(self.stem(planes))
        fine = fine + F.relu(self.encoder_block(fine))
        coarse = F.relu(self.down(fine))
        coarse = coarse + F.relu(self.local_block(coarse))
        coarse = coarse + F.relu(self.global_block(coarse.mean((2, 3), keepdim=True)))
        coarse = coarse + F.relu(self.dilated_block(coarse))
        fine = fine + _pixel_shuffle(self.up(coarse))
        fine = fine + F.relu(self.decoder_block(fine))
        return _pixel_shuffle(self.head(fine))[:, 0] + 2 * planes[:, 0]

    def export_weights(self) -> NDArray[np.float32]:
        """Return all parameters as one flat array, with kernels as [y, x, input, output]."""
        parts = (x.permute(2, 3, 1, 0) if x.ndim > 1 else x for x in self.parameters())
        return torch.cat([x.detach().flatten() for x in parts]).numpy()


def _pixel_shuffle(x: Tensor) -> Tensor:
    """Rearrange channels (y, x, c) into 2 x 2 cells of c channels, in channels-last memory."""
    count, _, side, _ = x.shape
    cells = x.permute(0, 2, 3, 1).reshape(count, side, side, 2, -1).transpose(2, 3)
    return cells.reshape(count, 2 * side, 2 * side, -1).permute(0, 3, 1, 2)
