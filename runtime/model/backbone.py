"""The public V-JEPA 2 and DINOv2 checkpoints: their download, and their tensors under our names."""

from dataclasses import dataclass
from functools import partial
from math import isqrt
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open

from runtime.hub import load_from_hub
from runtime.kernels.layout import PATCH
from runtime.model.config import ModelConfig
from runtime.model.network import Weights

_QKV = "query", "key", "value"
_SCALED_LAYERS = (
    ("proj", "attention.output.dense", "layer_scale1"),
    ("mlp.fc2", "mlp.fc2", "layer_scale2"),
)
_BLOCK_LAYERS = {
    "norm1": "norm1",
    "proj": "attention.proj",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}
_OTHER_LAYERS = {
    "encoder.embed": "encoder.embeddings.patch_embeddings.proj",
    "encoder.norms.0": "encoder.layernorm",
    "encoder.bridge.0": "predictor.embeddings.predictor_embeddings",
    "predictor.norm": "predictor.layernorm",
    "predictor.proj": "predictor.proj",
}


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str
    name: str
    sha256: str

    def fetch(self) -> Path:
        """A pinned file that is already cached costs no request; a download shows progress."""
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.repo, self.name, revision=self.revision)
        return Path(load_from_hub(download, f"the backbone {self.repo}"))


VJEPA2_LARGE = HubFile(
    "facebook/vjepa2-vitl-fpc64-256",
    "b3c1679b7c34d3255ef3547f27c7b226aefab26f",
    "model.safetensors",
    "25466aef85727d16546c6cf8c99f12fcfad9cbca8225d45f23685e2e025b786b",
)
DINOV2_SMALL = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "model.safetensors",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)


def backbone_weights(path: Path, config: ModelConfig) -> Weights:
    """Everything but the head, from a checkpoint in the layout of `transformers`."""
    with safe_open(path, "pt") as file:
        read = file.get_tensor
        yield "mask_token", read("predictor.embeddings.mask_tokens")[0].flatten()
        for kind in ("weight", "bias"):
            for ours, theirs in _OTHER_LAYERS.items():
                if config.observer and ours == "predictor.proj":
                    continue
                tensor = read(f"{theirs}.{kind}")
                yield f"{ours}.{kind}", tensor.flatten(1) if tensor.ndim > 2 else tensor
            for stack, sizes in (("encoder", config.encoder), ("predictor", config.predictor)):
                for index in range(sizes.depth):
                    block, layer = f"{stack}.blocks.{index}", f"{stack}.layer.{index}"
                    parts = [f"{layer}.attention.{x}.{kind}" for x in _QKV]
                    yield f"{block}.qkv.{kind}", torch.cat([read(part) for part in parts])
                    for ours, theirs in _BLOCK_LAYERS.items():
                        yield f"{block}.{ours}.{kind}", read(f"{layer}.{theirs}.{kind}")


def image_encoder_weights(path: Path, config: ModelConfig) -> Weights:
    """DINOv2, from a checkpoint in the layout of `transformers`, for this model's crops."""
    assert config.observer
    with safe_open(path, "pt") as file:
        read, prefix = file.get_tensor, "observer.image"
        kernel = read("embeddings.patch_embeddings.projection.weight")
        # Its patches are smaller than ours. Shrinking ours is linear, so the kernel can do it.
        lines = torch.eye(PATCH, dtype=torch.float32, device="cpu")[None, None]
        shrink = F.interpolate(lines, (kernel.shape[-1], PATCH), mode="bicubic")[0, 0]
        yield f"{prefix}.embed.weight", (shrink.T @ kernel @ shrink).flatten(1)
        yield f"{prefix}.embed.bias", read("embeddings.patch_embeddings.projection.bias")
        places = read("embeddings.position_embeddings")[0]
        grid = places[1:].T.unflatten(1, (isqrt(len(places) - 1), -1))
        grid = F.interpolate(grid[None], config.crop_size // PATCH, mode="bicubic")[0]
        first = places[:1] + read("embeddings.cls_token")[0]
        yield f"{prefix}.places", torch.cat([first, grid.flatten(1).T])
        for index in range(config.observer.stack.depth):
            block, layer = f"{prefix}.blocks.{index}", f"encoder.layer.{index}"
            for kind in ("weight", "bias"):
                parts = [f"{layer}.attention.attention.{x}.{kind}" for x in _QKV]
                yield f"{block}.qkv.{kind}", torch.cat([read(part) for part in parts])
                for name in ("norm1", "norm2", "mlp.fc1"):
                    yield f"{block}.{name}.{kind}", read(f"{layer}.{name}.{kind}")
                for ours, theirs, scale in _SCALED_LAYERS:
                    tensor, gain = (
                        read(f"{layer}.{theirs}.{kind}"),
                        read(f"{layer}.{scale}.lambda1"),
                    )
                    yield (
                        f"{block}.{ours}.{kind}",
                        tensor * (gain[:, None] if tensor.ndim > 1 else gain),
                    )
