"""Simulates a real camera on rendered images: blur, exposure, noise and compression."""

import io

import av
import cv2
import numpy as np
from numpy.random import Generator

from training.render.model import Array
from training.render.posing import sample_noise
from training.render.scene_spec import Camera

_MAX_MOTION_BLUR = 9  # pixels


def _compute_motion_blur(camera: Camera, rng: Generator) -> Array:
    """Return [T, 2]: the image motion of distant points during the exposure, in pixels."""
    far_points = camera.eye - camera.view[:, 2, :3] * 100 * camera.near
    flow = camera.project_points(
        np.vstack([far_points[1:], far_points[-1:]])
    ) - camera.project_points(far_points)
    flow[-1] = flow[-2]
    return np.asarray((flow * rng.uniform(0, 0.5)).clip(-_MAX_MOTION_BLUR, _MAX_MOTION_BLUR))


def _blur_image(image: Array, blur_sigma: float, motion_blur: Array) -> Array:
    sigmas = np.hypot(blur_sigma, motion_blur / np.sqrt(12))
    size = 2 * np.ceil(1.5 * sigmas).astype(int) + 1
    return np.asarray(cv2.GaussianBlur(image, size.tolist(), sigmas[0], sigmaY=sigmas[1]))


def apply_camera_effects(images: Array, camera: Camera, times: Array, rng: Generator) -> Array:
    """Return RGB uint8 [T, H, W, 3] from `images` [T, H, W, 4], whose last channel is ignored.

    `camera` determines the motion blur, and `times` [T] is in seconds.
    """
    height, width = images.shape[1:3]
    blur_sigma = rng.uniform(0.5, 0.75) if rng.random() < 0.75 else rng.uniform(0.75, 1.5)
    sharpening = rng.uniform(0.2, 0.8) * (rng.random() < 0.3)
    auto_exposure = np.clip(115 / (images[::6, ::8, ::8, :3].mean() + 1), 0.8, 2.0) ** 0.6
    exposures = auto_exposure * np.exp(
        rng.normal(0, 0.08) + 0.02 * sample_noise(times, rng, 1)[:, 0]
    )
    levels = np.linspace(0, 1, 256)[:, None] * np.exp(rng.normal(0, 0.04, 3))
    gamma = np.exp(rng.normal(0, 0.15))
    haze = 0.15 * rng.random() ** 3
    contrast = rng.uniform(0, 0.5)
    noise = rng.standard_normal((height + 32, width + 32, 1), np.float32) * 6 * rng.random() ** 2
    noise = np.rint(noise).astype(np.int8).repeat(3, axis=2)
    frames = np.empty((len(images), height, width, 3), np.uint8)
    for index, motion_blur in enumerate(_compute_motion_blur(camera, rng)):
        frame = _blur_image(
            cv2.cvtColor(images[index], cv2.COLOR_RGBA2RGB), blur_sigma, motion_blur
        )
        if sharpening:
            blurred = cv2.GaussianBlur(frame, (5, 5), 0)
            frame = cv2.addWeighted(frame, 1 + sharpening, blurred, -sharpening, 0)
        tones = (levels * exposures[index]).clip(0, 1) ** gamma
        tones += contrast * (tones**2 * (3 - 2 * tones) - tones)
        frame = cv2.LUT(frame, np.rint(255 * (haze + (1 - haze) * tones)).astype(np.uint8)[:, None])
        y, x = rng.integers(32, size=2)
        frames[index] = cv2.add(frame, noise[y : y + height, x : x + width], dtype=cv2.CV_8U)
    return frames


def encode_video(frames: Array, crf: int) -> bytes:
    """Encode RGB uint8 `frames` [T, H, W, 3] as H.264, at x264's constant rate factor `crf`.

    The compression artifacts are an intended augmentation.
    """
    file = io.BytesIO()
    with av.open(file, "w", format="h264") as container:
        options = {"crf": str(crf), "preset": "superfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=24, options=options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            planes = np.asarray(cv2.cvtColor(frame, cv2.COLOR_RGB2YUV_I420), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()


def decode_video(video: bytes) -> Array:
    """Decode the H.264 stream `video` to RGB uint8 [T, H, W, 3]."""
    with av.open(io.BytesIO(video), "r", format="h264") as container:
        container.streams.video[0].codec_context.thread_count = 1
        planes = [frame.to_ndarray() for frame in container.decode(video=0)]
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_I420) for frame in planes])
