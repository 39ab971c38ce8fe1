"""Random layered scenes of masked photographs, and their rendering on any device.

Scene coordinates have the target at the origin, its longer side as the unit, and y downward.
Time runs from -0.5 to 0.5 over a window. From the back, the layers are a background, two
distractors, the target and two occluders. Distractors are pasted just as occluders are, so that a
seam beside the target does not prove an occlusion.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from training.light.fast_layers import compile_on_gpu
from training.light.photographs import CANVAS_SIDE, OBJECT_SIDE

Scenes = dict[str, Tensor]  # each is [scenes, layers], except `borders`: [scenes, 4]

_LAYER_COUNT, _TARGET = 6, 3
_LAYER_PROBABILITIES = 1, 0.55, 0.25, 1, 0.85, 0.3
_OWN_BACKGROUND_PROBABILITY = 0.65
_UNBOUNDED = 50.0


def sample_scenes(count: int, cumulative_weights: Tensor) -> Scenes:
    """Draw `count` scenes. `cumulative_weights` [photographs] ascends to 1."""
    device = cumulative_weights.device
    layer = torch.arange(_LAYER_COUNT, device=device)

    def uniform(low: float = 0, high: float = 1, width: int = _LAYER_COUNT) -> Tensor:
        return torch.empty(count, width, device=device).uniform_(low, high)

    def normal(std: float) -> Tensor:
        return torch.empty(count, _LAYER_COUNT, device=device).normal_(0, std)

    is_target, is_background = layer == _TARGET, layer == 0
    is_barrier = (uniform() < 0.45) & ~is_target & ~is_background  # painted with its photograph
    is_moving = (uniform() < 0.65) & ~is_target
    size = torch.where(is_background | is_barrier, uniform(1, 3), uniform(0.45, 1.7))
    size = torch.where(is_target, 1, size)
    photos = torch.searchsorted(cumulative_weights, uniform())
    scenes = {
        "photo": photos.clamp(max=len(cumulative_weights) - 1),
        "x": uniform(-0.55, 0.55) * ~is_target,
        "y": uniform(-0.45, 0.6) * ~is_target,
        "travel_x": normal(0.5) * is_moving,
        "travel_y": normal(0.12) * is_moving,
        "scale_x": size * normal(0.07).exp() * torch.where(uniform() < 0.5, -1, 1),
        "scale_y": size * normal(0.07).exp(),
        "stretch": normal(0.15) * uniform(),  # of the width over time, as when an object turns
        "angle": normal(1) * torch.where(uniform() < 0.12, 0.45, 0.07),
        "spin": normal(0.25) * uniform() ** 2,
        # One traveling wave along each axis bends the photograph, as limbs would move.
        "bend": uniform(-0.02, 0.055).clamp(min=0) * ~is_barrier,
        **{f"wave_{name}": normal(4) for name in ("xx", "xy", "yx", "yy")},
        **{f"phase_{axis}": uniform(0, 2 * math.pi) for axis in "xy"},
        "frequency": normal(7),
    }
    brightness = normal(0.12)
    scenes |= {f"gain_{index}": (brightness + normal(0.04)).exp() for index in range(3)}
    # A photograph of the same directory, and at times the same one, is the hardest neighbor.
    neighbors = (scenes["photo"][:, _TARGET, None] + normal(3).long()) % len(cumulative_weights)
    is_neighbor = (uniform() < 0.25) & ~is_target & ~is_background & ~is_barrier
    scenes["photo"] = torch.where(is_neighbor, neighbors, scenes["photo"])
    copies_target = is_background & (uniform(width=1) < _OWN_BACKGROUND_PROBABILITY)
    scenes = {name: x[:, _TARGET, None].where(copies_target, x) for name, x in scenes.items()}

    kind, side = uniform(), uniform()
    is_wall, is_fence = kind < 0.6, kind > 0.88  # the others are poles
    # Walls stand below the target most often, as tables and counters do.
    quarter_turns = (side > 0.2).int() + (side > 0.68) + (side > 0.88)
    bar_width = torch.where(is_fence, uniform(0.02, 0.12), uniform(0.04, 0.45))
    enabled = [uniform(width=1) < probability for probability in _LAYER_PROBABILITIES]
    is_cut = uniform(width=4) < 0.07
    return scenes | {
        "opacity": torch.cat(enabled, 1).float(),
        "is_barrier": is_barrier,
        "direction": quarter_turns * math.pi / 2 + normal(0.3) * uniform(),
        "offset": torch.where(is_wall, uniform(-0.2, 0.4), uniform(-0.35, 0.2)),
        "thickness": torch.where(is_wall, _UNBOUNDED, bar_width),
        "period": torch.where(is_fence, uniform(0.2, 0.6), 2 * _UNBOUNDED),
        "half_length": torch.where(is_wall & (uniform() < 0.3), uniform(0.2, 0.8), _UNBOUNDED),
        "roughness": uniform(-0.06, 0.04).clamp(min=0),
        "flatness": is_barrier * uniform() ** 2,
        # The distances from the origin to the image's left, top, right and bottom edges.
        "borders": torch.where(is_cut, uniform(0.05, 0.5, 4), uniform(0.55, 2.5, 4)),
    }


def _sample_layers(
    canvases: Tensor, scenes: Scenes, layers: slice, times: Tensor, crops: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return colors [N, L, F, C - 1, S, S], alpha [N, L, F, S, S] and in-image [N, F, S, S].

    canvases is [photographs, C, side, side] with alpha last, times [N, F], and crops [N, F, 3]:
    the center's x and y, and the side.
    """
    count, frame_count = times.shape
    steps = (torch.arange(size, device=times.device) + 0.5) / size - 0.5
    x, y = (crops[..., axis, None] + crops[..., 2:] * steps for axis in (0, 1))
    x, y, time = x[:, None, :, None], y[:, None, :, :, None], times[:, None, :, None, None]
    left, top, right, bottom = scenes["borders"].view(count, 4, 1, 1, 1).split(1, 1)
    inside = ((x > -left) & (x < right) & (y > -top) & (y < bottom))[:, 0]

    p = {name: value[:, layers, None, None, None] for name, value in scenes.items()}
    x, y = x - p["travel_x"] * time, y - p["travel_y"] * time
    angle, unit = p["angle"] + p["spin"] * time, 2 * OBJECT_SIDE / CANVAS_SIDE
    cos, sin, dx, dy = angle.cos(), angle.sin(), x - p["x"], y - p["y"]
    u = (dx * cos + dy * sin) / (p["scale_x"] * (p["stretch"] * time).exp())
    v = (dy * cos - dx * sin) / p["scale_y"]
    bend_u, bend_v = (
        torch.sin(
            u * p[f"wave_{a}x"] + v * p[f"wave_{a}y"] + p[f"phase_{a}"] + p["frequency"] * time
        )
        for a in "xy"
    )
    u, v = unit * (u + p["bend"] * bend_u), unit * (v + p["bend"] * bend_v)
    sources = canvases[scenes["photo"][:, layers].flatten()].float()
    grid = torch.stack([u, v], -1).view(len(sources), frame_count * size, size, 2)
    samples = F.grid_sample(sources, grid, padding_mode="reflection", align_corners=False)
    samples = samples.view(count, -1, canvases.shape[1], frame_count, size, size).transpose(2, 3)

    cos, sin = p["direction"].cos(), p["direction"].sin()
    along = y * cos - x * sin - p["x"]
    ripple = p["roughness"] * (
        torch.sin(along * 3 * p["wave_xx"]) + torch.sin(along * 8 * p["wave_yy"])
    )
    across = x * cos + y * sin - p["offset"] + ripple
    across = (across + 0.05) % p["period"] - 0.05  # the margin keeps the near edge soft
    distance = across.minimum(p["thickness"] - across).minimum(p["half_length"] - along.abs())
    barrier_alpha = (distance * OBJECT_SIDE / 1.5 + 0.5).clamp(0, 1)
    photo_alpha = samples[:, :, :, -1] / 255 * (u.abs().maximum(v.abs()) < 1)
    alpha = torch.where(p["is_barrier"], barrier_alpha, photo_alpha) * p["opacity"]
    return samples[:, :, :, :-1], alpha, inside


@compile_on_gpu
def render_masks(
    canvases: Tensor, scenes: Scenes, times: Tensor, crops: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return the target's visible and amodal masks, each bool [N, F, size, size]."""
    layers = slice(_TARGET, None)
    _, alpha, inside = _sample_layers(canvases[:, 3:], scenes, layers, times, crops, size)
    amodal = alpha[:, 0] > 0.5
    return amodal & (alpha[:, 1:].amax(1) <= 0.5) & inside, amodal


@compile_on_gpu
def render_frames(
    canvases: Tensor, scenes: Scenes, times: Tensor, crops: Tensor, size: int
) -> dict[str, Tensor]:
    """Return the images and labels that `make_example` describes, each [N, F, ...]."""
    colors, alpha, inside = _sample_layers(canvases, scenes, slice(None), times, crops, size)
    gains = torch.stack([scenes[f"gain_{index}"] for index in range(3)], -1)
    flat_colors = canvases[scenes["photo"], :3, CANVAS_SIDE // 2, CANVAS_SIDE // 8].float()
    flatness = scenes["flatness"][..., None, None, None, None]
    colors = colors.lerp(flat_colors[:, :, None, :, None, None], flatness)
    colors = colors * gains[:, :, None, :, None, None]
    image = colors[:, 0]
    for layer in range(1, _LAYER_COUNT):
        image = image.lerp(colors[:, layer], alpha[:, layer, :, None])
    amodal, front = alpha[:, _TARGET] > 0.5, alpha[:, _TARGET + 1 :] > 0.5
    visible = amodal & ~front.any(1) & inside
    is_occluder = (front & amodal[:, None])[..., 2::4, 2::4].flatten(3).any(3)[..., None, None]
    has_target = visible.flatten(2).any(2)[..., None, None]
    return {
        "colours": (image * inside[:, :, None]).clamp(0, 255).byte().permute(0, 1, 3, 4, 2),
        "visible": visible,
        "complete": amodal,
        "inside": inside & has_target,
        "drawn": has_target.expand_as(visible),
        "occluders": ((front & is_occluder).any(1) & inside)[..., 2::4, 2::4],
        "occluders_known": torch.ones_like(visible[..., 0, 0]),
    }
