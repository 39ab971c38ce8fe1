"""The weights that a light model's training starts from, and the bundle that it writes."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from runtime.atomic import create_directory_atomically
from runtime.errors import ModelError
from runtime.kernels.crop import tubelet_rows
from runtime.model.backbone import (
    DINOV2_SMALL,
    VJEPA2_LARGE,
    backbone_weights,
    image_encoder_weights,
)
from runtime.model.bundle import Bundle, save_tensors, write_bundle
from runtime.model.catalog import find_bundle
from runtime.model.config import PUBLISHED_SIZES, ModelConfig
from runtime.model.encoder import KeptEncoder
from runtime.model.light_head import LightHead
from runtime.model.network import build_network, empty_network
from runtime.model.observer import Observer

State = dict[str, Tensor]

AUXILIARY_HEADS = ("probe.", "occluders.")
# Beside a bundle's weights, and not read by the runtime: the auxiliary heads and the logit bias.
_TRAINING_FILE = "training.safetensors"
_POSITIONS, _OUTPUT_BIAS = "observer.image.places", "head.base.bias"


def load_pretrained_state(config: ModelConfig) -> State:
    """Return the public DINOv2 and V-JEPA 2 predictor, with all other layers untrained."""
    head, observer = LightHead(config), Observer(config)
    assert observer.prompt
    for parameter in (*head.out.parameters(), *observer.prompt.parameters()):
        torch.nn.init.zeros_(parameter)
    state = head.state_dict(prefix="head.") | observer.state_dict(prefix="observer.")
    state[_OUTPUT_BIAS].fill_(-2.0)  # objects fill little of a crop
    state |= dict(image_encoder_weights(DINOV2_SMALL.fetch(), config))
    state |= dict(backbone_weights(VJEPA2_LARGE.fetch(), config))
    return state | KeptEncoder(config).state_dict(prefix="encoder.")


def load_bundle_state(bundle: Bundle, config: ModelConfig) -> State:
    """Return the weights of a light `bundle`, adapted to `config` and without its logit bias.

    Raises `ModelError` if they differ in more than the crop size and the context encoder.
    """
    if not bundle.config.observer:
        raise ModelError(f"--start-from must be a light model, got {bundle.name}")
    state = {name: x.float() for name, x in bundle.weights()}
    if (bundle.config.encoder, bundle.config.levels) != (config.encoder, config.levels):
        state = _replace_encoder(state, bundle.config, config)
    if bundle.config.crop_size != config.crop_size:
        state[_POSITIONS] = _load_positions(config.crop_size)
    expected = {name: x.shape for name, x in empty_network(config).named_parameters()}
    if {name: x.shape for name, x in state.items()} != expected:
        raise ModelError(f"--start-from {bundle.name} has other layer sizes than --model")
    if (path := bundle.folder / _TRAINING_FILE).exists():
        state |= load_file(path)
        state[_OUTPUT_BIAS] = state[_OUTPUT_BIAS] - state.pop("logit_bias")
    return state


def _replace_encoder(state: State, old_config: ModelConfig, config: ModelConfig) -> State:
    """The new context encoder starts near a constant: the mean output of the old one."""
    frame_count, size = old_config.window, old_config.crop_size // 2
    colors = F.interpolate(255 * torch.rand(frame_count, 3, 12, 12), size, mode="bilinear")
    rows = tubelet_rows(colors[None])
    indices = torch.arange(0, rows.shape[1], 5)
    old_encoder = build_network(old_config, state.items(), borrow=True).encoder
    encoder = KeptEncoder(config).state_dict(prefix="encoder.")
    encoder["encoder.bridge.0.weight"].normal_(std=0.002)
    encoder["encoder.bridge.0.bias"] = old_encoder(rows[:, indices], indices[None]).mean((0, 1))
    return {name: x for name, x in state.items() if not name.startswith("encoder.")} | encoder


def _load_positions(crop_size: int) -> Tensor:
    """Return DINOv2's position embedding for `crop_size`, from the shipped model of that size.

    It is never trained. Interpolating that of another crop size would be off by 40%.
    """
    sizes = {x.crop_size: name for name, x in PUBLISHED_SIZES.items() if x.observer}
    return dict(find_bundle(sizes[crop_size]).weights())[_POSITIONS]


def write_model(
    directory: Path, config: ModelConfig, state: State, logit_bias: float, license: str | None
) -> None:
    """Replace `directory` with a self-contained int8 bundle, with `logit_bias` added."""
    state = {name: x.detach().cpu() for name, x in state.items()}
    state[_OUTPUT_BIAS] = state[_OUTPUT_BIAS] + logit_bias
    auxiliary = {
        name: state.pop(name).contiguous() for name in [*state] if name.startswith(AUXILIARY_HEADS)
    }
    with create_directory_atomically(directory, replace=True) as temporary:
        write_bundle(temporary, config, state.items(), licence=license, quantize=True)
        auxiliary["logit_bias"] = torch.tensor(float(logit_bias))
        save_tensors(auxiliary, temporary / _TRAINING_FILE)
