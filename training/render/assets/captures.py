"""Motion capture from the CMU database, retargeted to the shared skeleton.

A file has 120 rows per second: the root's position, then an inverse rotation vector for each of 38
joints.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.model import MOTION_FPS, Array
from training.render.scene_spec import UP, create_rotation
from training.render.skeleton import BONES, PARENTS, encode_motion

# For each of BONES, the file's joints that lead to it from its parent.
_JOINT_CHAINS = [[0], [13], [14], [15], [16], [17, 18]]
_JOINT_CHAINS += [[joint] for first in (20, 29) for joint in range(first, first + 4)]
_JOINT_CHAINS += [[1, 2], [3], [4], [5], [7, 8], [9], [10], [11]]
_LEG_SPREAD = np.radians(20)  # in their rest pose
_METERS_PER_UNIT = 0.0564
_THIGH, _SHIN = 7.5 * _METERS_PER_UNIT, 7.3 * _METERS_PER_UNIT
_CYCLE_SECONDS = {"walking": (0.9, 1.6), "running": (0.55, 0.95)}
_SEGMENT_FRAMES = 4 * MOTION_FPS
_KINDS = {"walking": "walking", "running": "running", "basketball_signal": "standing"}
_LICENSE = "CMU-mocap"  # free for any use, except resale of the data itself
_AUTHOR = "CMU Graphics Lab (mocap.cs.cmu.edu), funded by NSF EIA-0196217"


def _read_capture(path: Path) -> tuple[Array, Array]:
    """Return each bone's world rotation from the T-pose [F, J, 3, 3], and the root's path."""
    rows = np.loadtxt(path, delimiter=",")[1 :: 120 // MOTION_FPS]  # the first is a T-pose
    local = Rotation.from_rotvec(-rows[:, 3:].reshape(-1, 3)).as_matrix().reshape(-1, 38, 3, 3)
    rotations = np.tile(np.eye(3), (len(rows), len(BONES), 1, 1))
    for bone, chain in enumerate(_JOINT_CHAINS):
        rotations[:, bone] = rotations[:, max(PARENTS[bone], 0)]
        for joint in chain:
            rotations[:, bone] = rotations[:, bone] @ local[:, joint]
    for side, sign in (("l", 1), ("r", -1)):
        first = BONES.index(f"thigh_{side}")
        rotations[:, first : first + 4] @= create_rotation(
            np.array([0, 0, 1.0]), sign * _LEG_SPREAD
        )
    return rotations, rows[:, :3] * _METERS_PER_UNIT


def _compute_foot_heights(rotations: Array, path: Array) -> Array:
    thighs = np.array([BONES.index("thigh_l"), BONES.index("thigh_r")])
    legs = _THIGH * rotations[:, thighs, 1, 1] + _SHIN * rotations[:, thighs + 1, 1, 1]
    ankle = path[:, 1] - legs.max(axis=1)
    # Minus the height of a raised heel.
    return np.asarray((ankle - np.percentile(ankle, 20) - 0.08).clip(0))


def _find_best_cycle(motion: Array, path: Array, seconds: tuple[float, float]) -> slice | None:
    """Return the gait cycle that loops most smoothly among those that travel over 0.8 m."""
    cycles = [
        (np.abs(motion[first] - motion[first + length]).sum(), first, length)
        for length in range(*(round(bound * MOTION_FPS) for bound in seconds))
        for first in range(len(motion) - length)
        if np.linalg.norm(path[first + length] - path[first]) > 0.8
    ]
    if not cycles:
        return None
    _, first, length = min(cycles)
    return slice(first, first + length)


def load_captures(download_directory: Path) -> Iterator[Asset]:
    """Yield the CMU motions, fetching them into `download_directory` if needed."""
    directory = sources.CAPTURES.fetch(download_directory)
    for file in sorted(directory.rglob("*.txt")):
        kind = _KINDS.get(file.stem.rpartition("_")[0], "action")
        rotations, path = _read_capture(file)
        heading = np.unwrap(np.arctan2(rotations[:, 0, 0, 2], rotations[:, 0, 2, 2]))
        facing = create_rotation(UP, -gaussian_filter1d(heading, MOTION_FPS / 2))[:, None]
        motion = encode_motion(facing @ rotations, _compute_foot_heights(rotations, path))
        if kind in _CYCLE_SECONDS:
            spans = [_find_best_cycle(motion, path, _CYCLE_SECONDS[kind])]
        else:
            spans = [
                slice(start, start + _SEGMENT_FRAMES)
                for start in range(0, len(motion) - 45, _SEGMENT_FRAMES)
            ]
        recording = "-".join(file.with_suffix("").parts[-3:])
        for span in filter(None, spans):
            name, origin = f"{recording}-{span.start}", sources.CAPTURES.origin
            yield Asset(name, kind, motion[span], origin, _LICENSE, _AUTHOR, name)
