"""Everything that distinguishes one model from another, but for its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from runtime._native import MAX_WINDOW_LENGTH, CropRule
from runtime.errors import ModelError
from runtime.kernels.layout import PATCH

ENCODER_HEAD_SIZE = 64
PREDICTOR_HEAD_SIZE = 32

Rotary = Literal["tiled", "paired"]
Bridge = Literal["linear", "mlp"]
SteadyingKind = Literal["none", "all", "aligned"]
Precision = Literal["fp32", "bf16", "fp16", "fp8", "int8"]


@dataclass(frozen=True)
class StackConfig:
    width: int
    depth: int
    mlp_width: int


class Calibration(NamedTuple):
    sharpness: float = 1
    """Multiplies the logits, to make probabilities of them."""
    reliability: float = 1
    """The share of a predicted hidden part's probability that `confidence` counts on."""


@dataclass(frozen=True)
class ObserverConfig:
    stack: StackConfig
    levels: tuple[int, ...]
    width: int
    """Of a patch's features, once the levels are joined and reduced."""
    head_widths: tuple[int, int, int]
    """At a quarter, an eighth and a sixteenth of the crop's size."""
    prompted_from: int | None = None
    """The first block that sees the visible masks as well as the image."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ObserverConfig":
        lists: dict[str, Any] = {name: tuple(fields[name]) for name in ("levels", "head_widths")}
        return cls(**{**fields, **lists, "stack": StackConfig(**fields["stack"])})


@dataclass(frozen=True)
class ModelConfig:
    """A new field needs a default that leaves earlier models as they were."""

    crop_size: int
    encoder: StackConfig
    predictor: StackConfig
    levels: tuple[int, ...]
    """The encoder blocks, counted from 0, whose outputs are joined into a token's features."""
    window: int = 24
    """The frames that the networks see at once."""
    rotary: Rotary = "tiled"
    """How frequencies lie along a head's channels: as in V-JEPA 2, or in pairs as in 2.1."""
    bridge: Bridge = "linear"
    """The layers between the encoder's features and the predictor."""
    crop_rule: str = "paper"
    """How boxes become crops: a name from csrc/scheduler/crop_rule.h."""
    steadying: SteadyingKind = "none"
    """Which of a window's frames smooth each other's logits. In the paper, none do."""
    recrop: bool | Literal["auto"] = True
    """Whether there is a second pass by default. "auto" skips it where its crops barely move."""
    precisions: tuple[Precision, ...] = ("fp32",)
    """Those in which its masks hold, so that "auto" may take them. The preferred come first."""
    calibration: Calibration = Calibration()  # noqa: RUF009 (it is immutable)
    observer: ObserverConfig | None = None
    """Set in a light model. This image encoder takes the place of the pass over all tokens, and
    the tokens are cut from the crop at half its size."""

    def __post_init__(self) -> None:
        _require_among("rotary variant", self.rotary, get_args(Rotary))
        _require_among("bridge", self.bridge, get_args(Bridge))
        _require_among("steadying", self.steadying, get_args(SteadyingKind))
        _require_among("crop rule", self.crop_rule, tuple(CropRule.__members__))
        if self.recrop not in (True, False, "auto"):
            raise ModelError(f"the model's recrop is {self.recrop!r}, not true, false or 'auto'")
        if not (self.calibration.sharpness > 0 and 0 < self.calibration.reliability <= 1):
            raise ModelError(f"the model's calibration is out of range: {self.calibration}")
        for precision in self.precisions:
            _require_among("precision", precision, get_args(Precision))
        if not _is_among(self.crop_size, sizes := range(2 * self.pitch, 513, self.pitch)):
            raise ModelError(
                f"the crop size must be {sizes[0]}, {sizes[1]}, ... or 512, not {self.crop_size}"
            )
        if not _is_among(self.window, range(2, MAX_WINDOW_LENGTH + 1, 2)):
            raise ModelError(
                f"the window must be 2, 4, ... or {MAX_WINDOW_LENGTH}, not {self.window}"
            )
        if self.encoder.width % ENCODER_HEAD_SIZE or self.predictor.width % PREDICTOR_HEAD_SIZE:
            raise ModelError("the model's widths are not whole numbers of attention heads")
        if list(self.levels) != sorted(set(self.levels) & set(range(self.encoder.depth))):
            raise ModelError(f"levels {self.levels} are not ascending encoder blocks")
        first = self.observer.prompted_from if self.observer else None
        if self.observer and first is not None:
            _require_among("first prompted block", first, range(self.observer.stack.depth))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelConfig":
        stacks = {name: StackConfig(**fields[name]) for name in ("encoder", "predictor")}
        lists: dict[str, Any] = {
            name: tuple(fields[name]) for name in ("levels", "precisions") if name in fields
        }
        lists["calibration"] = Calibration(*fields.get("calibration", ()))
        observer = fields.get("observer") and ObserverConfig.from_dict(fields["observer"])
        typed: dict[str, Any] = {**fields, **stacks, **lists, "observer": observer}
        return cls(**typed)

    @property
    def remembers(self) -> bool:
        """Whether the objects' memory has a say in the masks, as it has in the crops."""
        return self.crop_rule == "remembered"

    @property
    def tubelets(self) -> int:
        return self.window // 2

    @property
    def pitch(self) -> int:
        """The crop's pixels along a token's side."""
        return 2 * PATCH if self.observer else PATCH

    @property
    def grid_side(self) -> int:
        return self.crop_size // self.pitch

    @property
    def patches(self) -> int:
        """The rows that a window's crops are cut into."""
        return self.tubelets * (self.crop_size // PATCH) ** 2

    @property
    def tokens(self) -> int:
        return self.tubelets * self.grid_side**2

    @property
    def feature_width(self) -> int:
        return len(self.levels) * self.encoder.width


def _is_among(value: object, choices: range) -> bool:
    return isinstance(value, int) and value in choices


def _require_among(what: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise ModelError(f"the model's {what} is {value!r}, not one of {listed}")


# What follows from each of Meta's backbones. V-JEPA 2's masks stray in bf16, and only its values
# are known to fit fp16.
VJEPA2: dict[str, Any] = {"rotary": "tiled", "bridge": "linear", "precisions": ("fp16", "fp32")}
VJEPA2_1: dict[str, Any] = {
    "rotary": "paired",
    "bridge": "mlp",
    "precisions": ("bf16", "fp16", "fp32"),
}

_LARGE = StackConfig(1024, 24, 4096), StackConfig(384, 12, 1536), (23,)
_DEEP_PREDICTOR = StackConfig(384, 24, 1536)
_LIGHT_STACKS = StackConfig(192, 2, 768), _LARGE[1], (1,)
_DINOV2_SMALL = ObserverConfig(StackConfig(384, 12, 1536), (3, 7, 11), 384, (64, 128, 192), 4)
_LIGHT: dict[str, Any] = VJEPA2 | {
    "observer": _DINOV2_SMALL,
    "crop_rule": "remembered",
    "steadying": "aligned",
    "recrop": False,
    "precisions": ("fp16", "int8", "bf16", "fp32"),
}

PUBLISHED_SIZES = {
    "edge": ModelConfig(192, *_LIGHT_STACKS, **_LIGHT),
    "base": ModelConfig(256, *_LIGHT_STACKS, **_LIGHT),
    "vitl-128": ModelConfig(128, *_LARGE, **VJEPA2),
    "vitl-256": ModelConfig(256, *_LARGE, **VJEPA2),
    "vitg": ModelConfig(
        256, StackConfig(1408, 40, 6144), _DEEP_PREDICTOR, (9, 19, 29, 39), **VJEPA2_1
    ),
    "vitG": ModelConfig(
        256, StackConfig(1664, 48, 8192), _DEEP_PREDICTOR, (11, 23, 37, 47), **VJEPA2_1
    ),
}
