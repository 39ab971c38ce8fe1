"""Examples composited from masked photographs on the training device. None is seen twice."""

from itertools import accumulate

import torch
from torch import Tensor

from runtime.model.observer import other_views
from training.light.collage_scene import Scenes, render_frames, render_masks, sample_scenes
from training.light.track_samples import WINDOW
from training.light.warping import compute_boxes
from training.student import Example

_STILL_PROBABILITY, _CAUSAL_PROBABILITY = 0.4, 0.4  # for one tubelet; else it is from a window
_OVERVIEW_SIZE, _OVERVIEW_SIDE = 56, 1.4  # in pixels, and in scene units
_MIN_VISIBLE_FRACTION = 0.2
_SMOOTHING_FRAMES = 3.0


def _plan_crops(visible: Tensor) -> Tensor:
    """Overview masks [N, F, S, S] -> crops [N, F, 3], close to the runtime's `remembered` rule.

    That rule runs on the host. Here a box widens toward the union of all frames' boxes as less of
    the object is visible, and squares of twice its side are smoothed over time.
    """
    device = visible.device
    low, high = (x * _OVERVIEW_SIDE / 2 for x in compute_boxes(visible))
    area = visible.sum((2, 3))[..., None]
    widening = ((0.7 - area / area.amax(1, keepdim=True).clamp(min=1)) / 0.35).clamp(0, 1)
    low = low.lerp(low.amin(1, keepdim=True), widening)
    high = high.lerp(high.amax(1, keepdim=True), widening)
    side = 2 * ((high - low).amax(2, keepdim=True) + _OVERVIEW_SIDE / _OVERVIEW_SIZE)
    squares = torch.cat([(low + high) / 2, side.clamp(min=0.4)], 2)
    frames = torch.arange(visible.shape[1], device=device)
    weights = (-0.5 * ((frames[:, None] - frames) / _SMOOTHING_FRAMES) ** 2).exp()
    weights = weights * ((area.mT > 0) + 1e-4)
    squares = (weights / weights.sum(2, keepdim=True)) @ squares
    jitter = torch.randn(len(visible), 1, 3, device=device)
    center, side = squares.split([2, 1], 2)
    jittered = center + 0.02 * side * jitter[..., :2], side * (0.07 * jitter[..., 2:]).exp()
    return torch.cat(jittered, 2)


class CollageGenerator:
    """Makes batches of examples with these `lengths`, without any transfer to or from the host.

    `canvases` is from `load_canvases`, and `weights` has the sampling weight of each.
    """

    def __init__(
        self, canvases: Tensor, weights: list[float], lengths: list[int], crop_size: int
    ) -> None:
        self.lengths, self._canvases, self._crop_size = lengths, canvases, crop_size
        device = canvases.device
        self._cumulative_weights = (torch.tensor([*accumulate(weights)]) / sum(weights)).to(device)
        self._is_single = torch.tensor(lengths).to(device) == 1
        pairs = [(index, rank) for index, length in enumerate(lengths) for rank in range(length)]
        self._example_indices, self._ranks = torch.tensor(pairs).T.to(device)

    def _select_scenes(self) -> tuple[Scenes, Tensor, Tensor]:
        """Return scenes, their frames' times [N, WINDOW], and their overview masks.

        Of twice as many candidates, those are preferred whose target is partly hidden.
        """
        count, device = 2 * len(self.lengths), self._canvases.device
        scenes = sample_scenes(count, self._cumulative_weights)
        times = torch.linspace(-0.5, 0.5, WINDOW, device=device).expand(count, -1)
        crops = _OVERVIEW_SIDE * (torch.arange(3, device=device) == 2).expand(count, WINDOW, -1)
        visible, amodal = render_masks(self._canvases, scenes, times, crops, _OVERVIEW_SIZE)
        fraction = (visible.sum((2, 3)) / amodal.sum((2, 3)).clamp(min=1))[:, 0]
        priority = torch.rand(count, device=device) + 0.1 * (fraction < 0.95)
        indices = (priority * (fraction > _MIN_VISIBLE_FRACTION)).topk(count // 2).indices
        return {name: x[indices] for name, x in scenes.items()}, times[indices], visible[indices]

    def generate_batch(self) -> Example:
        """Return the tensors that `make_example` describes, for all examples end to end."""
        scenes, times, overview = self._select_scenes()
        device, size, examples = times.device, self._crop_size, self._example_indices
        kind = torch.rand(len(times), device=device)
        is_still = self._is_single & (kind < _STILL_PROBABILITY)
        starts_window = self._is_single & (kind < _STILL_PROBABILITY + _CAUSAL_PROBABILITY)
        times = torch.where(is_still[:, None], times[:, :1], times)
        overview = torch.where(is_still[:, None, None, None], overview[:, :1], overview)
        crops = _plan_crops(overview)
        half, _ = render_masks(self._canvases, scenes, times, crops, size // 2)

        # Time has no direction here, so a window's first tubelet is also a causal example.
        area = overview.sum((2, 3))[:, ::2]
        keys = torch.rand(area.shape, device=device) + (area > 0.25 * area.amax(1, keepdim=True))
        tubelets = torch.where(starts_window[:, None], 0, keys.argsort(1, descending=True))
        tubelets = tubelets[examples, self._ranks]
        frames = examples[:, None], 2 * tubelets[:, None] + torch.arange(2, device=device)
        scenes = {name: x[examples] for name, x in scenes.items()}
        return render_frames(self._canvases, scenes, times[frames], crops[frames], size) | {
            "half": half[frames],
            "views": other_views(half.half())[examples, tubelets],
            "tubelets": tubelets,
        }
