"""Scenes on a floor: the subjects, neighbors and occluders of each layout."""

from dataclasses import dataclass

from training.render.floor_layout import FloorLayout
from training.render.object_factory import ObjectFactory
from training.render.scene_spec import SceneSpec

Weights = dict[str, float]  # relative weights for `ObjectFactory.sample_group`


@dataclass(frozen=True)
class LayoutConfig:
    """The distributions of one layout's objects and camera."""

    subjects: Weights
    neighbors: Weights
    occluders: Weights
    background: Weights
    neighbor_count_range: tuple[int, int]  # inclusive
    max_elevation: float  # radians that the camera may look down
    indoor_probability: float
    # Meters: a smaller subject is framed as if it were about this large.
    min_framed_size: float = 1.1
    contact: Weights | None = None  # one of these stands directly in front of the subject


_PEOPLE: Weights = {
    "walking_person": 4,
    "standing_person": 3,
    "athlete": 2,
    "running_person": 1,
    "figure": 0.7,
}
_FURNISHINGS: Weights = {
    "furniture": 4,
    "chair": 2,
    "set_table": 1.5,
    "plant": 1,
    "random_primitive": 1,
}
_BARRIERS: Weights = {"pole": 3, "fence": 2, "counter": 1.5, "wall": 1, "shrub": 1.5, "bush": 1.5}
_TRAFFIC: Weights = {"moving_vehicle": 4, "vehicle": 2, "cyclist": 3, "cycle": 1}
_SMALL: Weights = {"small_object": 2, "upright_object": 4, "sliding_object": 1}
_VEGETATION: Weights = {"tree": 4, "bush": 2, "outdoor": 1, "fence": 0.5}

LAYOUT_CONFIGS = {
    "tabletop": LayoutConfig(
        _SMALL, _SMALL, _SMALL, _SMALL, (4, 10), 0.8, 0.8, min_framed_size=0.3
    ),
    "room": LayoutConfig(
        _FURNISHINGS
        | {
            "dining_set": 4,
            "seated_person": 2,
            "walking_person": 3,
            "standing_person": 3,
            "animal": 0.7,
        },
        _FURNISHINGS | {"standing_person": 1.5, "walking_person": 1, "seated_person": 1},
        _FURNISHINGS
        | {"set_table": 3, "counter": 1.5, "wall": 0.7, "block": 1, "walking_person": 2},
        _FURNISHINGS,
        (1, 4),
        0.5,
        1.0,
    ),
    "crowd": LayoutConfig(
        _PEOPLE,
        _PEOPLE | {"outdoor": 1, "furniture": 1},
        _PEOPLE
        | {name: weight / 2 for name, weight in _BARRIERS.items()}
        | {"outdoor": 2, "block": 1},
        _VEGETATION | {"walking_person": 2, "vehicle": 1},
        (1, 4),
        0.45,
        0.3,
    ),
    "counter": LayoutConfig(
        {
            "standing_person": 5,
            "seated_person": 2.5,
            "athlete": 1,
            "walking_person": 1,
            "figure": 0.7,
            "animal": 1,
        },
        _FURNISHINGS | {"standing_person": 3, "seated_person": 1},
        _FURNISHINGS | {"standing_person": 1, "walking_person": 1},
        _FURNISHINGS | {"standing_person": 1},
        (0, 2),
        0.35,
        0.7,
        contact={"counter": 3, "set_table": 4, "vehicle": 1.5, "furniture": 2, "block": 1},
    ),
    "lattice": LayoutConfig(
        {"railing": 3, "chair": 3, "cycle": 2, "cyclist": 1, "empty_table": 1, "plant": 0.5},
        _FURNISHINGS | {"standing_person": 1.5, "cycle": 1},
        _PEOPLE | {"block": 2, "counter": 1, "pole": 2, "furniture": 2, "animal": 1},
        _VEGETATION | _FURNISHINGS,
        (0, 2),
        0.5,
        0.4,
    ),
    "street": LayoutConfig(
        _TRAFFIC | {"walking_person": 2},
        _TRAFFIC | {"walking_person": 3, "standing_person": 1, "outdoor": 2, "pole": 1},
        _BARRIERS
        | {"moving_vehicle": 2, "vehicle": 2, "walking_person": 2, "outdoor": 2, "tree": 1},
        _VEGETATION | {"vehicle": 2, "wall": 1},
        (1, 3),
        0.45,
        0.0,
    ),
    "field": LayoutConfig(
        {"animal": 8, "rider": 1.3},
        {"animal": 8, "walking_person": 1, "standing_person": 0.5, "bush": 1, "outdoor": 1},
        _BARRIERS | {"animal": 5, "tree": 1.5, "outdoor": 1.5, "walking_person": 0.7},
        _VEGETATION,
        (1, 4),
        0.5,
        0.05,
        min_framed_size=0.8,
    ),
}


def compose_floor_scene(layout: str, factory: ObjectFactory) -> SceneSpec:
    """Return a scene of `layout`, a key of `LAYOUT_CONFIGS`, with objects from `factory`."""
    config, rng = LAYOUT_CONFIGS[layout], factory.rng
    subject = factory.sample_group(config.subjects)
    elevation = 0.06 + config.max_elevation * rng.random() ** 1.6 * (
        1.7 if rng.random() < 0.08 else 1
    )
    size = max(
        subject.size[1], 0.65 * subject.size.max(), config.min_framed_size * rng.uniform(0.8, 1.3)
    )
    is_close_up = subject.actors[0].kind == "person" and rng.random() < 0.15
    floor = FloorLayout(
        factory, subject, elevation, size * (0.6 if is_close_up else 1), 0.7 if is_close_up else 0.5
    )
    moves_far = subject.speed * factory.times[-1] > 1.3 * subject.size[[0, 2]].max()
    if config.contact:
        floor.place_in_contact(factory.sample_group(config.contact))
        if rng.random() < 0.3:
            floor.place_in_front(factory.sample_group(config.occluders))
    elif moves_far and rng.random() < 0.35:
        # It becomes fully occluded.
        floor.place_in_front(factory.create_full_occluder(subject), centered=True)
    else:
        for _ in range(rng.choice(4, p=[0.12, 0.43, 0.33, 0.12])):
            floor.place_in_front(factory.sample_group(config.occluders))
    for _ in range(rng.integers(*config.neighbor_count_range, endpoint=True)):
        floor.place_beside(factory.sample_group(config.neighbors))
    for _ in range(rng.integers(1, 5)):
        floor.place_behind(factory.sample_group(config.background))
    return floor.build_spec(layout, rng.random() < config.indoor_probability)
