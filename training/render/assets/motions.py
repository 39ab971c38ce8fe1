"""Human animations from glTF files, retargeted to the shared skeleton."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pygltflib import GLTF2, Animation
from scipy.spatial.transform import Rotation, Slerp

from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.model import MOTION_FPS, Array
from training.render.skeleton import BONES, compute_t_pose_rotations, encode_motion

_KINDS = {  # the first that matches
    "": r"T-Pose|Rest Pose|Levitate|Flying|Swim_Idle|Crawl RM",
    "walking": "Walk",
    "running": r"Jog|Sprint|Run",
    "sitting": r"Sitting_(Idle|Talking)|Driving",
    "standing": r"^Idle|Interact|PickUp|Confused|Consume|Greeting|Nod|Reject|Shiver|Angry|Dizzy",
    "action": r".",
}
_RIGIFY_NAMES = {
    **{"hips": "pelvis", "neck": "neck_01", "shoulder": "clavicle", "upper_arm": "upperarm"},
    **{"forearm": "lowerarm", "shin": "calf", "toe": "ball", "spine.0": "spine_"},
    **{"DEF-": "", ".L": "_l", ".R": "_r"},
}


def _map_bone_name(name: str) -> str:
    if name.startswith("DEF-"):
        for rigify_name, skeleton_name in _RIGIFY_NAMES.items():
            name = name.replace(rigify_name, skeleton_name)
    return name


def _read_floats(file: GLTF2, index: int, width: int) -> Array:
    accessor = file.accessors[index]
    start = file.bufferViews[accessor.bufferView].byteOffset + accessor.byteOffset
    values = np.frombuffer(file.binary_blob(), "<f4", accessor.count * width, start)
    return values.reshape(-1, width).astype(float)


def _sample_bones(file: GLTF2, animation: Animation | None) -> tuple[Array, Array]:
    """Return world rotations [F, J, 3, 3] and positions [F, J, 3]; the rest pose for None."""
    tracks = {}
    for channel in animation.channels if animation else ():
        if animation and (width := {"rotation": 4, "translation": 3}.get(channel.target.path)):
            sampler = animation.samplers[channel.sampler]
            key_times = _read_floats(file, sampler.input, 1)[:, 0]
            tracks[channel.target.node, width] = (
                key_times,
                _read_floats(file, sampler.output, width),
            )
    end = max((key_times[-1] for key_times, _ in tracks.values()), default=0)
    times = np.arange(max(1, round(end * MOTION_FPS))) / MOTION_FPS
    world = {}

    def visit_node(index: int, parent: Array) -> None:
        node, local = file.nodes[index], np.tile(np.eye(4), (len(times), 1, 1))
        key_times, values = tracks.get((index, 4), (times[:1], [node.rotation or [0, 0, 0, 1]]))
        rotations = Rotation.from_quat(values)
        if len(key_times) > 1:
            rotations = Slerp(key_times, rotations)(times.clip(key_times[0], key_times[-1]))
        local[:, :3, :3] = rotations.as_matrix()
        key_times, values = tracks.get((index, 3), (times[:1], [node.translation or [0, 0, 0]]))
        local[:, :3, 3] = np.transpose(
            [np.interp(times, key_times, x) for x in np.transpose(values)]
        )
        world[_map_bone_name(node.name)] = parent @ local
        for child in node.children:
            visit_node(child, parent @ local)

    for root in file.scenes[0].nodes:
        visit_node(root, np.eye(4))
    matrices = np.stack([world[bone] for bone in BONES], axis=1)
    return matrices[..., :3, :3], matrices[..., :3, 3]


def load_motions(download_directory: Path) -> Iterator[Asset]:
    """Yield the Mesh2Motion animations, fetching them into `download_directory` if needed."""
    for source in sources.MOTIONS:
        file = GLTF2.load(next(source.fetch(download_directory).rglob("*.glb")))
        (rest,), (joints,) = _sample_bones(file, None)
        from_t_pose = (compute_t_pose_rotations(joints) @ rest).swapaxes(-1, -2)
        for animation in file.animations:
            kind = next(kind for kind, names in _KINDS.items() if re.search(names, animation.name))
            if not kind:
                continue
            rotations, positions = _sample_bones(file, animation)
            motion = encode_motion(
                rotations @ from_t_pose, (positions[..., 1].min(axis=1) - 0.06).clip(0)
            )
            author = "Mesh2Motion and its contributors"
            yield Asset(animation.name, kind, motion, source.origin, "CC0-1.0", author, None)
