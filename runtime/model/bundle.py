"""Bundles: a folder with config.json and safetensors files (docs/formats.md)."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from runtime.atomic import create_directory_atomically
from runtime.errors import ModelError
from runtime.model.backbone import HubFile, backbone_weights, image_encoder_weights
from runtime.model.checksums import file_sha256, verify
from runtime.model.config import ModelConfig
from runtime.model.network import Weights
from runtime.model.quantization import SCALE_SUFFIX, dequantize_tensor, quantize_tensor
from runtime.model.versions import identity, migrated

FORMAT = "occjepa-bundle"
VERSION = 4
_UNQUANTIZED_VERSION = 3  # version 4 adds only the int8 storage
_SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class Bundle:
    name: str
    folder: Path
    config: ModelConfig
    files: dict[str, str]  # name -> SHA-256
    backbone: HubFile | None  # set where the files hold only changes to a public checkpoint
    image_backbone: HubFile | None = None  # likewise, for a light model's image encoder
    licence: str | None = None  # of the weights, as an SPDX expression

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        path = folder / "config.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}")
            if stored["version"] > VERSION:
                raise ValueError(f"version {stored['version']} needs a newer occjepa-runtime")
            files = dict(stored["files"])
            if any(Path(name).name != name for name in files):
                raise ValueError("it lists a file outside its folder")
            backbone = HubFile(**stored["backbone"]) if stored["backbone"] else None
            image = HubFile(**stored["image_backbone"]) if stored.get("image_backbone") else None
            config = (migrated if stored["version"] < 3 else ModelConfig.from_dict)(stored["model"])
            return cls(
                str(folder.resolve()), folder, config, files, backbone, image, stored.get("licence")
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{path} does not describe a model bundle: {cause}") from error

    @property
    def digest(self) -> str:
        """Changes whenever the sizes or any weight do."""
        parts = [identity(self.config), self.files, self.backbone and self.backbone.sha256]
        parts += [self.image_backbone.sha256] if self.image_backbone else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def weights(self) -> Weights:
        if not (self.backbone or self.image_backbone):
            yield from self.own_weights()
            return
        changes = dict(self.own_weights())
        readers = (self.image_backbone, image_encoder_weights), (self.backbone, backbone_weights)
        public = (read(_verified(file), self.config) for file, read in readers if file)
        for name, tensor in chain.from_iterable(public):
            if f"{name}.down" in changes:
                up, down = changes.pop(f"{name}.up"), changes.pop(f"{name}.down")
                tensor = tensor + up.float() @ down.float()
            yield name, changes.pop(name, tensor)
        yield from changes.items()

    def own_weights(self) -> Weights:
        for name, sha256 in self.files.items():
            verify(self.folder / name, sha256, "Copy or convert the model again")
            with safe_open(self.folder / name, "pt") as file:
                keys = dict.fromkeys(file.keys())
                for key in keys:
                    if (scale_key := key + SCALE_SUFFIX) in keys:
                        yield key, dequantize_tensor(*map(file.get_tensor, (key, scale_key)))
                    elif not key.endswith(SCALE_SUFFIX):
                        yield key, file.get_tensor(key)


def _verified(file: HubFile) -> Path:
    path = file.fetch()
    verify(path, file.sha256, f"Delete {path.resolve()} to download it again")
    return path


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file with its directory's permissions: `save_file` ignores the umask."""
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_bundle(
    folder: Path,
    config: ModelConfig,
    weights: Weights,
    backbone: HubFile | None = None,
    image_backbone: HubFile | None = None,
    licence: str | None = None,
    quantize: bool = False,
) -> None:
    """Write a bundle atomically. With `quantize`, large matrices are stored in int8."""
    with create_directory_atomically(folder) as draft:
        files = {}
        for number, shard in enumerate(_shards(weights, quantize), start=1):
            path = draft / f"weights-{number:02d}.safetensors"
            save_tensors(shard, path)
            files[path.name] = file_sha256(path)
        stored = {
            "format": FORMAT,
            "version": VERSION if quantize else _UNQUANTIZED_VERSION,
            "model": asdict(config),
            "backbone": backbone and asdict(backbone),
            "image_backbone": image_backbone and asdict(image_backbone),
            "licence": licence,
            "files": files,
        }
        (draft / "config.json").write_text(json.dumps(stored, indent=2) + "\n")


def _shards(weights: Weights, quantize: bool) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if size > _SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        tensor = tensor.detach().contiguous().clone()
        shard |= quantize_tensor(name, tensor) if quantize else {name: tensor}
        size += tensor.nbytes
    yield shard
