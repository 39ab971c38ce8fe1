"""The skeleton that all people and human motions share."""

import numpy as np

from training.render.meshing import normalize
from training.render.model import Array

_TRUNK = ["pelvis", "spine_01", "spine_02", "spine_03", "neck_01", "head"]
_ARM = ["clavicle", "upperarm", "lowerarm", "hand"]
_LEG = ["thigh", "calf", "foot", "ball"]

BONES = _TRUNK + [f"{bone}_{side}" for limb in (_ARM, _LEG) for side in "lr" for bone in limb]
PARENTS = [-1, 0, 1, 2, 3, 4, 3, 6, 7, 8, 3, 10, 11, 12, 0, 14, 15, 16, 0, 18, 19, 20]
ARMS = slice(BONES.index("clavicle_l"), BONES.index("thigh_l"))


def _compute_shortest_rotation(start: Array, end: Array) -> Array:
    skew = np.outer(end, start) - np.outer(start, end)
    return np.asarray(np.eye(3) + skew + skew @ skew / (1 + start @ end))


def compute_t_pose_rotations(joints: Array) -> Array:
    """Return each bone's rotation [J, 3, 3] from the rest pose `joints` [J, 3] to the T-pose."""
    rotations = np.tile(np.eye(3), (len(BONES), 1, 1))
    for side, sign in (("l", 1.0), ("r", -1.0)):
        for bone in ("upperarm", "lowerarm", "thigh", "calf"):
            index = BONES.index(f"{bone}_{side}")
            direction = np.array([sign, 0, 0] if bone in _ARM else [0, -1.0, 0])
            rotations[index] = _compute_shortest_rotation(
                normalize(joints[index + 1] - joints[index]), direction
            )
        rotations[BONES.index(f"hand_{side}")] = rotations[BONES.index(f"lowerarm_{side}")]
    return rotations


def encode_motion(rotations: Array, foot_heights: Array) -> Array:
    """Convert world `rotations` from the T-pose, [F, J, 3, 3], to the stored motion format.

    That is [F, J, 3, 4]: each rotation relative to its parent's, with `foot_heights` [F], in
    meters, at [:, 0, 1, 3].
    """
    motion = np.zeros((*rotations.shape[:-1], 4), np.float32)
    motion[..., :3] = rotations
    motion[:, 1:, :, :3] = rotations[:, PARENTS[1:]].swapaxes(-1, -2) @ rotations[:, 1:]
    motion[:, 0, 1, 3] = foot_heights
    return motion


def compute_bone_matrices(joints: Array, local: Array) -> Array:
    """Return skinning matrices [T, J, 3, 4] for the rest pose `joints` [J, 3].

    `local` [T, J, 3, 3] holds rotations from the T-pose, each relative to its parent's.
    """
    rest = compute_t_pose_rotations(joints)
    chain, rotations = local.copy(), np.empty_like(local)
    positions = np.tile(joints, (len(local), 1, 1))
    for bone, parent in enumerate(PARENTS):
        if parent >= 0:
            chain[:, bone] = chain[:, parent] @ local[:, bone]
            positions[:, bone] = positions[:, parent] + rotations[:, parent] @ (
                joints[bone] - joints[parent]
            )
        rotations[:, bone] = chain[:, bone] @ rest[bone]
    return np.concatenate(
        [rotations, positions[..., None] - rotations @ joints[..., None]], axis=-1
    )
