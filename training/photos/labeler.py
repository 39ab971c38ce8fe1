"""Segments a photograph's main object: DINOv2's attention gives box prompts for SAM 2."""

from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from transformers import Dinov2Model, Sam2Config, Sam2Model

from runtime.adapters.sam2_tracker import DEFAULT_REVISION
from runtime.backends.device import Device
from runtime.choices import DEFAULT_SAM
from runtime.hub import load_from_hub
from runtime.kernels.crop import DEVIATION, MEAN
from runtime.model.backbone import DINOV2_SMALL
from training.photos.mask_filter import is_intact_object
from training.render.model import Array

_INPUT_SIZE = 448  # SAM's default of 1024 costs six times as much
_MASK_SIZE = _INPUT_SIZE // 4
# Of the photograph's longer side: SAM is inaccurate on an object that fills the image.
_PADDING_RATIO = 1.15
_TAIL_FRACTIONS = 0.015, 0.05  # of the attention, left outside each side of a box prompt
_MIN_QUALITY, _MIN_STABILITY = 0.89, 0.77


def _preprocess_image(square: Array, size: int) -> Tensor:
    interpolation = cv2.INTER_AREA if len(square) > size else cv2.INTER_CUBIC
    pixels = cv2.resize(square, (size, size), interpolation=interpolation)
    return torch.from_numpy((pixels / 255 - MEAN) / DEVIATION).float().permute(2, 0, 1)[None]


def _load_small_sam(local_files_only: bool) -> Any:
    options: dict[str, Any] = {"revision": DEFAULT_REVISION, "local_files_only": local_files_only}
    config: Any = Sam2Config.from_pretrained(DEFAULT_SAM, **options)
    config.prompt_encoder_config.image_size = _INPUT_SIZE
    config.vision_config.backbone_config.image_size = [_INPUT_SIZE, _INPUT_SIZE]
    config.vision_config.backbone_feature_sizes = [[_INPUT_SIZE // n] * 2 for n in (4, 8, 16)]
    return Sam2Model.from_pretrained(DEFAULT_SAM, config=config, **options)


class Labeler:
    """Runs both models on the CPU, and downloads them if they are not cached."""

    def __init__(self) -> None:
        self._bf16 = "bf16" in Device().native_precisions()
        self._sam = load_from_hub(_load_small_sam, DEFAULT_SAM)
        load_dino = partial(
            Dinov2Model.from_pretrained,
            DINOV2_SMALL.repo,
            revision=DINOV2_SMALL.revision,
            attn_implementation="eager",
        )
        self._dino = load_from_hub(load_dino, DINOV2_SMALL.repo)

    @torch.inference_mode()
    def __call__(self, photo: Array) -> Array | None:
        """Return the mask, bool [H, W], of RGB `photo` [H, W, 3], or None if it is unreliable."""
        height, width = photo.shape[:2]
        side = int(_PADDING_RATIO * max(height, width))
        top, left = (side - height) // 2, (side - width) // 2
        borders = top, side - height - top, left, side - width - left
        square = cv2.copyMakeBorder(photo, *borders, cv2.BORDER_REPLICATE)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            logits = self._predict_logits(square, self._compute_attention(square))
        if logits is None:
            return None
        mask = cv2.resize(logits, (side, side), interpolation=cv2.INTER_CUBIC) > 0
        mask = mask[top : top + height, left : left + width]
        return mask if is_intact_object(mask) else None

    def _compute_attention(self, square: Array) -> Array:
        """Return [_MASK_SIZE, _MASK_SIZE], summing to 1. Clipping weights a body like a face."""
        heads = self._dino(_preprocess_image(square, 224), output_attentions=True).attentions[-1]
        weights = heads[0, :, 0, 1:].mean(0).view(16, 16).float().numpy()
        low, high = np.quantile(weights, [0.5, 0.85])
        weights = cv2.resize(weights.clip(low, high) - low, (_MASK_SIZE, _MASK_SIZE)) + 1e-12
        return np.asarray(weights / weights.sum())

    def _predict_logits(self, square: Array, attention: Array) -> Array | None:
        embeddings = self._sam.get_image_embeddings(_preprocess_image(square, _INPUT_SIZE))

        def predict_masks(boxes: Array, **options: Any) -> tuple[Array, Array]:
            corners = torch.from_numpy(boxes)[None].float() * (_INPUT_SIZE / _MASK_SIZE)
            output = self._sam(image_embeddings=embeddings, input_boxes=corners, **options)
            masks, quality = output.pred_masks[0].flatten(0, 1), output.iou_scores.flatten()
            return masks.float().numpy(), quality.float().numpy()

        cumulative_attention = [attention.sum(axis).cumsum() for axis in (0, 1)]
        boxes = [
            [x.searchsorted(q) for q in (tail, 1 - tail) for x in cumulative_attention]
            for tail in _TAIL_FRACTIONS
        ]
        candidates, quality = predict_masks(np.array(boxes))
        attention_excess = ((candidates > 0) * (attention - 1.3 / attention.size)).sum((1, 2))
        best_candidate = candidates[(quality + attention_excess).argmax()]
        x, y, width, height = cv2.boundingRect(
            (cv2.medianBlur(best_candidate, 3) > 0).view(np.uint8)
        )
        (logits,), (quality,) = predict_masks(
            np.array([[x, y, x + width, y + height]]),
            input_masks=torch.from_numpy(best_candidate)[None, None],
            multimask_output=False,
        )
        mask = logits > 0
        is_stable = (logits > 1).sum() > _MIN_STABILITY * (logits > -1).sum()
        # An object part has too little attention, and a background too little for its area.
        is_attended = attention[mask].sum() > max(0.35, 1.8 * mask.mean())
        return np.asarray(logits) if quality > _MIN_QUALITY and is_stable and is_attended else None
