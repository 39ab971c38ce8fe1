"""Statistics of a directory of scenes."""

from collections import Counter
from pathlib import Path

import numpy as np

from training.render.scene import Scene

_OCCLUSION_BINS = {
    "under 2%": 0.02,
    "2 to 25%": 0.25,
    "25 to 50%": 0.5,
    "50 to 75%": 0.75,
    "over 75%": 1.1,
}


def _compute_fractions(names: list[str]) -> dict[str, float]:
    return {name: round(count / len(names), 3) for name, count in Counter(names).most_common()}


def summarize_scenes(paths: list[Path]) -> dict[str, object]:
    """Return size and occlusion statistics of the scene files `paths`, keyed by description."""
    layouts, kinds, bins, fully_occluded, truncated, sides = [], [], [], [], [], []
    for scene in map(Scene.load, paths):
        layouts.append(scene.layout)
        for target in scene.targets:
            kinds.append(scene.kinds[target.id - 1])
            bins.append(next(k for k, limit in _OCCLUSION_BINS.items() if target.covered < limit))
            inside, is_invisible = np.array(target.inside_area), np.array(target.visible_area) == 0
            fully_occluded.append(
                (is_invisible & (inside > 0.5 * np.array(target.complete_area))).any()
            )
            truncated.append(inside.sum() < 0.95 * sum(target.complete_area))
            sides.append(np.sqrt(max(target.complete_area)))
    return {
        "scenes": len(paths),
        "bytes a scene": round(np.mean([path.stat().st_size for path in paths])),
        "targets a scene": round(len(kinds) / len(paths), 2),
        "layouts": _compute_fractions(layouts),
        "kinds of target": _compute_fractions(kinds),
        "targets by the share that other objects hide": _compute_fractions(bins),
        "targets wholly covered in some frame": round(float(np.mean(fully_occluded)), 3),
        "targets cut by the image's edge": round(float(np.mean(truncated)), 3),
        "quartiles of the root of a target's area": np.percentile(sides, [25, 50, 75])
        .round()
        .tolist(),
    }
