"""Masked photographs as training and evaluation data."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.io import savemat

from runtime.demo_scene import draw_scene
from runtime.errors import InputError
from runtime.evaluation.scenes import find_scenes, read_scene
from runtime.evaluation.scores import iou
from training.light.collage import CollageGenerator
from training.light.photographs import list_photograph_paths, load_canvases, read_photograph
from training.photos import __main__ as command
from training.photos.datasets import DATASETS
from training.photos.mask_filter import is_intact_object
from training.photos.packing import pack_photographs, unpack_photographs

RED, BLUE = (255, 0, 0), (0, 0, 255)


def create_disc_mask(center=(60, 50), radius=35):
    return cv2.circle(np.zeros((100, 120), np.uint8), center, radius, 1, -1) > 0


def create_photo(color, background=(0, 128, 0)):
    return np.where(create_disc_mask()[..., None], (*color, 255), (*background, 0)).astype(np.uint8)


@pytest.fixture
def photos(tmp_path):
    for kind, color in {"red": RED, "blue": BLUE}.items():
        (directory := tmp_path / "photos" / kind).mkdir(parents=True)
        Image.fromarray(create_photo(color)).save(directory / "one.png")
    return tmp_path / "photos"


def generate_collages(photos, lengths, weights=(1, 1)):
    torch.manual_seed(0)
    canvases = load_canvases(list_photograph_paths(photos), torch.device("cpu"))
    return CollageGenerator(canvases, list(weights), lengths, 64).generate_batch()


def test_collage_target_pixels_match_visible_mask(photos):
    batch = generate_collages(photos, [1] * 80)
    colors, visible, amodal = (batch[x][:, 0] for x in ("colours", "visible", "complete"))
    assert (visible <= amodal & batch["inside"][:, 0]).all()
    hidden_fractions, different_occluder_count = [], 0
    for image, mask, amodal_mask in zip(
        colors.numpy(), visible.numpy(), amodal.numpy(), strict=True
    ):
        channels = image.argmax(-1)
        target_channel = np.bincount(channels[mask]).argmax()
        assert target_channel != 1 and (channels[mask] == target_channel).mean() > 0.9
        hull = cv2.convexHull(cv2.findNonZero(amodal_mask.copy().view(np.uint8)))
        # A disc stays convex.
        assert amodal_mask.sum() == pytest.approx(cv2.contourArea(hull), 0.15)
        hidden_fractions.append(1 - mask.sum() / amodal_mask.sum())
        different_occluder_count += (channels[amodal_mask & ~mask] != target_channel).any()
    assert min(hidden_fractions) == 0 and 0.15 < np.mean(hidden_fractions) < 0.5
    assert different_occluder_count > 40


def test_collage_crop_is_centered_on_visible_mask(photos):
    """A crop around the amodal mask would reveal the answer."""
    batch = generate_collages(photos, [1] * 80)
    is_still = (batch["colours"][:, 0] == batch["colours"][:, 1]).flatten(1).all(1)
    masks = batch["visible"][is_still, 0].numpy().astype(np.uint8)
    boxes = np.array([cv2.boundingRect(x) for x in masks])
    assert 20 < len(boxes) < 60
    assert np.abs(boxes[:, :2] + boxes[:, 2:] / 2 - 32).mean() < 1.5
    assert boxes[:, 2:].max(1).mean() == pytest.approx(32, 0.07)
    expected_features = F.avg_pool2d(batch["half"][is_still, :1].float(), 2).expand(-1, 4, -1, -1)
    torch.testing.assert_close(
        batch["views"][is_still].float(), expected_features, atol=2e-3, rtol=0
    )


def test_collages_follow_the_weights_and_lengths(photos):
    batch = generate_collages(photos, [3] * 8, weights=(0, 1))  # blue, red
    assert all(len(set(x)) == 3 for x in batch["tubelets"].view(8, 3).tolist())
    assert (batch["colours"][batch["visible"]].argmax(-1) == 0).float().mean() > 0.97


def test_exported_images_are_partly_occluded_and_deterministic(photos, tmp_path):
    for name in "ab":
        command.export(photos, tmp_path / name, 2)
    first, second = ([*map(read_scene, find_scenes(tmp_path / name))] for name in "ab")
    for actual, repeated in zip(first, second, strict=True):
        assert len(actual.frames) == 1 and (actual.frames == repeated.frames).all()
        assert 0 < actual.visible.sum() <= 0.95 * actual.amodal.sum()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_photograph_without_mask_raises_with_its_path(photos, tmp_path, mode):
    Image.new(mode, (50, 50), "grey").save(photos / "red" / "bare.png")
    with pytest.raises(InputError, match=r"bare\.png marks no object"):
        command.export(photos, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=r"bare\.png marks no object"):
        generate_collages(photos, [1], weights=(1, 0, 1))  # even if it is never sampled


def test_label_rejects_invalid_directories(photos, tmp_path):
    with pytest.raises(InputError, match="not a directory of photographs"):
        command.label(tmp_path / "out", [photos])
    with pytest.raises(InputError, match="same name"):
        command.label(tmp_path / "out", [photos / "red"] * 2)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("dataset", DATASETS)
def test_import_keeps_only_intact_objects(tmp_path, dataset):
    root, layout = tmp_path / "root", DATASETS[dataset]
    (mask_directory := root / Path(layout.mask_pattern).parent).mkdir(parents=True)
    (root / "Annotations").mkdir()
    masks = {"intact": create_disc_mask(), "cut": create_disc_mask((10, 50))} | (
        {"occluded": create_disc_mask()} if dataset == "voc" else {}
    )
    for name, mask in masks.items():
        save_image(root / layout.image_template.format(name), create_photo(RED)[..., :3])
        inner, outer = (
            f(mask.view(np.uint8), np.ones((3, 3))) > 0 for f in (cv2.erode, cv2.dilate)
        )
        labels = {
            "duts": 255 * mask,
            "pets": np.select([inner, outer], [1, 3], 2),
            "voc": np.select([inner, outer], [1, 255], 0),
        }.get(dataset, mask).astype(np.uint8)
        save_image(mask_directory / f"{name}{'_mask' * (dataset == 'penn-fudan')}.png", labels)
        savemat(mask_directory / f"{name}.mat", {"groundtruth": labels})
        flag = f"<occluded>{int(name == 'occluded')}</occluded>"
        (root / "Annotations" / f"{name}.xml").write_text(f"<a><object>{flag}</object></a>")
    command.import_dataset(tmp_path / "out", dataset, root)
    (path,) = list_photograph_paths(tmp_path / "out")
    result = read_photograph(path)
    assert path.stem == "intact-0" and iou(result[..., 3] > 0, result[..., 0] > 127) > 0.97
    with pytest.raises(InputError, match=f"is not the root of {dataset}"):
        command.import_dataset(tmp_path / "other", dataset, tmp_path)


def test_packed_photographs_keep_their_masks_and_backgrounds(photos, tmp_path):
    pack_photographs(photos, tmp_path / "photos.zip")
    unpack_photographs(tmp_path / "photos.zip", tmp_path / "copy")
    for paths in zip(
        list_photograph_paths(photos), list_photograph_paths(tmp_path / "copy"), strict=True
    ):
        expected, actual = (read_photograph(path).astype(int) for path in paths)
        assert (actual[..., 3] == expected[..., 3]).all() and np.abs(actual - expected).mean() < 3


def test_mask_filter_accepts_only_intact_objects():
    framed = np.pad(np.ones((80, 100), bool), 10)
    rejected = (
        create_disc_mask(radius=12),
        create_disc_mask((10, 50)),
        create_disc_mask((30, 50), 22) | create_disc_mask((90, 50), 22),
        framed,
    )
    assert is_intact_object(create_disc_mask()) and not any(map(is_intact_object, rejected))


@pytest.mark.slow
def test_label_segments_object_and_skips_empty_image(tmp_path):
    amodal = draw_scene().complete[0]
    x, y, width, height = cv2.boundingRect(amodal.view(np.uint8))
    duck = np.pad(amodal[y : y + height, x : x + width], 25)
    noise = np.random.default_rng(0).integers(20, size=(*duck.shape, 1))
    pixels = np.where(duck[..., None], (230, 180, 30), (60, 100, 140)) + noise
    (ducks := tmp_path / "ducks").mkdir()
    Image.fromarray(pixels.astype(np.uint8)).save(ducks / "duck.jpg")
    Image.new("L", (200, 150), "grey").save(ducks / "empty.png")
    command.label(tmp_path / "out", [ducks])
    (output_path,) = (tmp_path / "out" / "ducks").iterdir()
    assert iou(np.asarray(Image.open(output_path))[..., 3] > 0, duck) > 0.95
