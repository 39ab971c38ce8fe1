"""What the runtime is timed against, on the same clip and weights."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from bench.plain_model import PlainModel
from bench.workload import Workload
from runtime._native import Geometry, compute_nearest_indices
from runtime.model.config import ModelConfig

Crops = list[tuple[int, int, int]]
Squares = NDArray[np.float64]  # [T, 3]: centre y, centre x, side


class WindowModel(Protocol):
    config: ModelConfig
    device: torch.device

    def __call__(self, video: Tensor, mask: Tensor, half: Tensor, kept: Tensor) -> Tensor: ...


class PlainPipeline:
    """The paper's steps, one object, pass and window after another, all on the device."""

    def __init__(self, model: WindowModel) -> None:
        self.model: Callable[..., Tensor] = model
        self.size, self.device = model.config.crop_size, model.device
        # It has no memory of objects, so it does less than the runtime for a model that does.
        self.window, self.smooth = model.config.window, model.config.crop_rule != "paper"
        self.pitch, self.passes = model.config.pitch, 2 if model.config.recrop else 1

    @torch.no_grad()
    def __call__(self, work: Workload) -> dict[int, tuple[NDArray[np.bool_], NDArray[np.float64]]]:
        """Each object's masks and boxes."""
        geometry = Geometry(*work.frames.shape[1:3])
        frames = torch.from_numpy(work.frames).to(self.device).permute(0, 3, 1, 2)
        if geometry.shape != geometry.full_shape:
            frames = frames.float() if frames.is_cuda else frames
            frames = F.interpolate(frames, geometry.shape, mode="bilinear", antialias=True)
        frames = frames.float().round()
        return {key: self._object(frames, masks, geometry) for key, masks in work.visible.items()}

    def _object(
        self, frames: Tensor, masks: NDArray[np.bool_], geometry: Geometry
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        full = torch.from_numpy(masks).to(self.device)
        visible, (height, width) = _nearest(full, geometry.shape), geometry.shape
        pad = max(height, width) // 4 + 2
        canvas = F.pad(visible, (pad,) * 4)
        for _ in range(self.passes):
            logits, crops = self._pass(frames, visible, _squares(_boxes(canvas) - pad), geometry)
            canvas = F.pad(visible, (pad,) * 4)
            for image, square, (y, x, side) in zip(canvas, logits, crops, strict=True):
                image[y + pad : y + pad + side, x + pad : x + pad + side] |= _positive(square, side)
        scale, boxes = min(1, 720 / max(geometry.full_shape)), _boxes(full)
        for t, (y, x, side) in enumerate(crops):
            box = _boxes(_positive(logits[t], max(1, round(side / scale)))[None])[0]
            box += [round(x / scale), round(y / scale)] * 2
            boxes[t] = [*np.fmin(box, boxes[t])[:2], *np.fmax(box, boxes[t])[2:]]
        complete = _nearest(canvas[:, pad:-pad, pad:-pad], geometry.full_shape) | full
        return complete.cpu().numpy(), boxes

    def _pass(
        self, frames: Tensor, visible: Tensor, wanted: Squares, geometry: Geometry
    ) -> tuple[Tensor, Crops]:
        count, size, length = len(frames), self.size, self.window
        logits = frames.new_empty(count, size, size)
        crops: Crops = []
        mean, deviation = frames.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        for start in [*range(0, count - length, length), max(0, count - length)]:
            window = [min(start + slot, count - 1) for slot in range(length)]
            own = wanted[start : start + length]
            crops[start:] = [
                geometry.fit_crop(*x) for x in (_smoothed(own) if self.smooth else own)
            ]
            squares = frames.new_tensor([crops[t] for t in window])
            shown = visible[window, None].float()
            video = (_sample(frames[window], squares, size) / 255 - mean) / deviation
            mask, half = (_sample(shown, squares, n)[:, 0] > 0.5 for n in (size, size // 2))
            coverage = F.avg_pool3d(mask[None].float(), (2, self.pitch, self.pitch)).flatten()
            keep = coverage >= 0.25
            keep[coverage.argmax()] = True
            keep[coverage.argmin()] &= ~keep.all()
            result = self.model(video, mask, half, keep.nonzero()[:, 0])
            logits[start : start + length], logits[window[-1]] = result[: count - start], result[-1]
        return logits, crops


def _nearest(masks: Tensor, shape: tuple[int, int]) -> Tensor:
    rows, columns = map(compute_nearest_indices, masks.shape[1:], shape)
    return masks[:, rows].gather(
        2, masks.new_tensor(columns, dtype=torch.int64).expand(len(masks), len(rows), -1)
    )


def _positive(logits: Tensor, side: int) -> Tensor:
    return F.interpolate(logits[None, None], (side, side), mode="bilinear")[0, 0] > 0


def _boxes(masks: Tensor) -> NDArray[np.float64]:
    rows, columns = (masks.view(torch.uint8).amax(axis).cpu().numpy() for axis in (2, 1))
    ends = [x.shape[1] - x[:, ::-1].argmax(1) for x in (columns, rows)]
    boxes = np.stack([columns.argmax(1), rows.argmax(1), *ends], axis=1)
    return np.where(rows.any(1, keepdims=True), boxes, np.nan)


def _squares(boxes: NDArray[np.float64]) -> Squares:
    known = np.flatnonzero(~np.isnan(boxes[:, 0]))
    x0, y0, x1, y1 = boxes[known].T
    wanted = (y0 + y1) / 2, (x0 + x1) / 2, 2 * np.maximum(y1 - y0, x1 - x0)
    return np.stack([np.interp(np.arange(len(boxes)), known, values) for values in wanted], 1)


def _smoothed(squares: Squares) -> Squares:
    if len(squares) < 3:
        return squares
    result = np.empty_like(squares)
    for t, own in enumerate(squares):
        offsets = np.arange(len(squares)) - t
        change = np.polyfit(offsets, squares - own, 1, w=np.exp(-(offsets**2) / 36))[1]
        side = np.clip(own[2] + change[2], 0.75 * own[2], 3 * own[2])
        slack = side / 2 - 0.33 * own[2]
        result[t] = [*(own[:2] + change[:2].clip(-slack, slack)), side]
    return result


def _sample(images: Tensor, crops: Tensor, size: int) -> Tensor:
    steps = (torch.arange(size, device=images.device) + 0.5) * crops[:, 2:] / size
    ys, xs = (crops[:, :1] + steps) / images.shape[2], (crops[:, 1:2] + steps) / images.shape[3]
    grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=-1)
    return F.grid_sample(images, 2 * grid - 1, align_corners=False)


def compiled(model: PlainModel) -> PlainPipeline:
    """Blocks and head compiled for their exact shapes; on a GPU inside one CUDA graph."""
    on_gpu = model.device.type == "cuda"
    torch._dynamo.config.recompile_limit = 256
    model.block = torch.compile(model.block, dynamic=False, fullgraph=True)
    model.head = torch.compile(model.head, dynamic=False, fullgraph=True)
    pipeline = PlainPipeline(model)
    if on_gpu:
        pipeline.model = _graphed(model)
    return pipeline


def _graphed(model: PlainModel) -> Callable[..., Tensor]:
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
    pool = torch.cuda.graph_pool_handle()

    def run(*inputs: Tensor) -> Tensor:
        if (kept := len(inputs[-1])) not in graphs:
            fixed, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
            model(*fixed)
            with torch.cuda.graph(graph, pool):
                graphs[kept] = graph, fixed, model(*fixed)
        graph, fixed, logits = graphs[kept]
        for into, tensor in zip(fixed, inputs, strict=True):
            into.copy_(tensor)
        graph.replay()
        return logits

    return run


def transformers_networks(
    config: ModelConfig, dtype: torch.dtype, device: torch.device, kept_counts: list[int]
) -> Callable[[], None]:
    """Only both encoder passes and the predictor, with random weights: less than the whole job."""
    from transformers import VJEPA2Config, VJEPA2Model

    encoder, predictor = config.encoder, config.predictor
    sizes = VJEPA2Config(
        crop_size=config.crop_size,
        frames_per_clip=config.window,
        hidden_size=encoder.width,
        num_attention_heads=encoder.width // 64,
        num_hidden_layers=encoder.depth,
        mlp_ratio=(encoder.mlp_width + 0.5) / encoder.width,
        pred_hidden_size=predictor.width,
        pred_num_attention_heads=predictor.width // 32,
        pred_num_hidden_layers=predictor.depth,
        pred_mlp_ratio=predictor.mlp_width / predictor.width,
        attn_implementation="sdpa",
    )
    with device:
        model: Any = VJEPA2Model(sizes).to(dtype).eval()
        video = torch.randn(1, config.window, 3, config.crop_size, config.crop_size, dtype=dtype)
        places = torch.randperm(config.tokens)[None]

    def encode(x: Tensor, positions: Tensor | None) -> Tensor:
        for layer in model.encoder.layer:
            x = layer(x, positions)[0]
        return model.encoder.layernorm.forward(x)  # type: ignore[no-any-return]

    @torch.no_grad()
    def run() -> None:
        for count in kept_counts:
            kept, dropped = places[:, :count], places[:, count:]
            tokens = model.encoder.embeddings(video)
            z = encode(tokens, None).index_copy(1, kept[0], encode(tokens[:, kept[0]], kept))
            model.predictor(z, [kept], [dropped])

    return run
