"""Animates people and animals over a scene's frames."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from training.render.model import MOTION_FPS, Array, Model
from training.render.skeleton import ARMS, BONES, compute_bone_matrices

# Random bend of each bone, in radians: a few recorded motions must cover many poses.
_BEND_STDS = np.array([0.03, 0.06, 0.05, 0.05, 0.1, 0.15] + [0.03, 0.17, 0.2, 0.2] * 2 + [0.06] * 8)
_MIRRORED_BONES = [
    BONES.index(b[:-1] + {"l": "r", "r": "l"}[b[-1]] if b[-2] == "_" else b) for b in BONES
]
_MIRROR = np.outer([-1, 1, 1], [-1, 1, 1])
_SIDEWAYS = np.array([0.0, 0.0, 1.0])


def sample_noise(times: Array, rng: Generator, count: int, frequency: float = 0.5) -> Array:
    """Return smooth noise [T, count] of about unit amplitude.

    `times` is in seconds, `frequency` in Hz.
    """
    angular_frequencies = 2 * np.pi * frequency * np.exp(rng.normal(0, 0.6, (3, count)))
    phases = times[:, None, None] * angular_frequencies + rng.uniform(0, 2 * np.pi, (3, count))
    return np.asarray(0.8 * np.sin(phases).sum(axis=1))


def _resample_motion(motion: Array, times: Array, rng: Generator, loop: bool) -> Array:
    frame_positions = times * MOTION_FPS + rng.uniform(0, len(motion))
    if not loop:  # play forward, then backward
        frame_positions = np.abs(
            frame_positions % (2 * len(motion) - 2 + 1e-6) - (len(motion) - 1)
        ).clip(0, len(motion) - 1)
    first, fraction = frame_positions.astype(int), (frame_positions % 1)[:, None, None, None]
    before, after = motion[first % len(motion)], motion[(first + 1) % len(motion)]
    return np.asarray((1 - fraction) * before + fraction * after)


def skin_vertices(model: Model, bones: Array) -> Array:
    """Return positions and normals [T, V, 6] of `model`, posed by `bones` [T, J, 3, 4]."""
    assert model.weights is not None
    count = len(model.vertices)
    homogeneous = np.zeros((count, 2, 1, 4), np.float32)
    homogeneous[:, :, 0, :3] = model.vertices[:, :6].reshape(count, 2, 3)
    homogeneous[:, 0, 0, 3] = 1
    weighted = (homogeneous * model.weights[:, None, :, None]).reshape(2 * count, -1)
    matrices = bones.swapaxes(-1, -2).reshape(len(bones), -1, 3).astype(np.float32)
    return np.asarray(weighted @ matrices).reshape(len(bones), count, 6)


def _randomize_gait(local: Array, rng: Generator) -> Array:
    """Scale the stride, and reduce the forward lean that animators add."""
    bends = Rotation.from_matrix(local.reshape(-1, 3, 3)).as_rotvec().reshape(len(local), -1, 3)
    mean_bends = bends.mean(axis=0)
    bends = mean_bends + (bends - mean_bends) * rng.uniform(0.7, 1.15)
    straightening = mean_bends[: ARMS.start] * rng.uniform(0.2, 0.8)
    bends[:, : ARMS.start] -= straightening
    for thigh in ("thigh_l", "thigh_r"):
        bends[:, BONES.index(thigh)] += straightening[0]
    return np.asarray(Rotation.from_rotvec(bends.reshape(-1, 3)).as_matrix().reshape(local.shape))


def animate_person(
    model: Model,
    activity: str,
    motion: Array,
    arm_motion: Array | None,
    times: Array,
    rng: Generator,
) -> tuple[Array, Array]:
    """Return bone matrices [T, J, 3, 4] of `model`, and its height above the ground [T] in meters.

    `motion` [F, J, 3, 4] is an asset of the kind `activity`, sampled at `times` [T] in seconds.
    `arm_motion`, if given, replaces it for the arms.
    """
    assert model.joints is not None
    is_gait = activity in ("walking", "running")
    poses = _resample_motion(motion, times, rng, loop=is_gait or activity == "riding")
    local, foot_heights = poses[..., :3], poses[:, 0, 1, 3] * (activity in ("running", "action"))
    if arm_motion is not None:
        local[:, ARMS] = _resample_motion(arm_motion, times, rng, False)[:, ARMS, :, :3]
    if is_gait:
        local = _randomize_gait(local, rng)
    if rng.random() < 0.5:
        local = local[:, _MIRRORED_BONES] * _MIRROR
    bends = sample_noise(times, rng, 3 * len(BONES), 0.3).reshape(len(times), -1, 3) * 0.5
    bends = (
        (bends + rng.normal(0, 0.8, bends.shape[1:])) * _BEND_STDS[:, None] * rng.uniform(0.3, 1.3)
    )
    # A wider or narrower stance.
    for bone, radians in (
        ("thigh", rng.uniform(-0.03, 0.04)),
        ("upperarm", rng.uniform(-0.1, 0.1)),
    ):
        bends[:, BONES.index(f"{bone}_l")] -= radians * _SIDEWAYS
        bends[:, BONES.index(f"{bone}_r")] += radians * _SIDEWAYS
    rotations = Rotation.from_rotvec(bends.reshape(-1, 3)).as_matrix().reshape(local.shape)
    return compute_bone_matrices(model.joints, rotations @ local), foot_heights


def animate_animal(model: Model, motion: str, times: Array, rng: Generator) -> Array:
    """Return positions and normals [T, V, 6] of `model` playing `motion` at `times`, in seconds."""
    posed = skin_vertices(model, _resample_motion(model.motions[motion], times, rng, True))
    # Feet may leave the ground, but no vertex may go below it.
    lowest = posed[..., 1].min(axis=1, keepdims=True)
    posed[..., 1] -= lowest.min()
    return posed


def create_riding_motion(has_pedals: bool, rng: Generator) -> Array:
    """Return a looping motion [F, J, 3, 4] on a cycle if `has_pedals`, otherwise on a horse."""
    phase = np.linspace(0, 2 * np.pi, 28, endpoint=False)
    bends = np.zeros((len(phase), len(BONES), 3))  # about x, y and z, with z applied first
    lean = rng.uniform(0.1, 0.6) if has_pedals else rng.uniform(0, 0.25)
    bends[:, BONES.index("spine_01"), 0] = lean
    bends[:, BONES.index("head"), 0] = -0.7 * lean
    stroke = 0.35 * (has_pedals and rng.random() < 0.6)
    for side, sign in (("l", 1), ("r", -1)):
        swing = stroke * sign * np.sin(phase)
        bends[:, BONES.index(f"thigh_{side}")] = 0, 0, sign * (0.17 if has_pedals else 0.6)
        bends[:, BONES.index(f"thigh_{side}"), 0] = -0.85 - swing
        bends[:, BONES.index(f"calf_{side}"), 0] = 1.1 + 1.3 * swing
        bends[:, BONES.index(f"upperarm_{side}")] = -0.6 - lean * has_pedals, 0, -1.25 * sign
        bends[:, BONES.index(f"lowerarm_{side}"), 1] = -sign * (0.4 if has_pedals else 1.0)
    motion = np.zeros((*bends.shape, 4))
    rotations = Rotation.from_euler("zyx", bends.reshape(-1, 3)[:, ::-1]).as_matrix()
    motion[..., :3] = rotations.reshape(*bends.shape, 3)
    return motion
