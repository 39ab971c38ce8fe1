"""Types of the bindings in csrc/bindings. The C++ headers document each declaration."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Vec2: TypeAlias = tuple[float, float]
BoxTuple: TypeAlias = tuple[int, int, int, int]
Mask: TypeAlias = tuple[BoxTuple, NDArray[np.bool_]]
Logits: TypeAlias = tuple[tuple[int, int, int], BoxTuple, NDArray[np.float32]]

MAX_GAP_FRAMES: int
LOOKAHEAD_FRAMES: int
MAX_WINDOW_LENGTH: int
SLOT_BYTES: int
SLOT_FIELDS: list[str]

class NegativeMaskError(ValueError): ...
class SessionError(RuntimeError): ...
class DriverError(RuntimeError): ...

def compute_nearest_indices(input_size: int, output_size: int) -> list[int]: ...

class Geometry:
    full_shape: tuple[int, int]
    shape: tuple[int, int]
    def __init__(self, full_height: int, full_width: int) -> None: ...
    def fit_crop(
        self, center_y: float, center_x: float, side: float, /
    ) -> tuple[int, int, int]: ...

class ScanResult:
    table: NDArray[np.int64]
    def extract_masks(self, full: int, working: int, /) -> list[int]: ...

class MaskScanner:
    def __init__(self, geometry: Geometry, max_threads: int) -> None: ...
    def scan_ids(self, ids: NDArray[Any], max_objects: int, /) -> ScanResult: ...
    def scan_masks(self, masks: dict[int, NDArray[Any]], /) -> ScanResult: ...

def concat_bytes(parts: list[tuple[int, int]], out: int, max_threads: int, /) -> None: ...
def draw_masks(
    masks: list[tuple[BoxTuple, int]],
    region: BoxTuple,
    clear: bool,
    images: int,
    max_threads: int,
    /,
) -> None: ...

class CropRule:
    __members__: dict[str, CropRule]

class ShedFlag:
    __members__: dict[str, ShedFlag]
    skipped: ShedFlag
    def __int__(self) -> int: ...

class CameraMotionEstimator:
    def estimate_shifts(self, images: NDArray[np.uint8], max_threads: int, /) -> list[Vec2]: ...

class TrackState:
    center: Vec2
    size: Vec2
    position_std: float
    track_segment: tuple[int, int]
    area: float
    visible_fraction: float

class Trajectory:
    def __init__(self, geometry: Geometry, /) -> None: ...
    def add_observation(
        self, frame: int, box: BoxTuple, area: int, camera_shift: Vec2, /
    ) -> None: ...
    def compute_gating_distance(
        self, frame: int, box: BoxTuple, area: int, camera_shift: Vec2, /
    ) -> float: ...
    def set_amodal_box(self, frame: int, box: BoxTuple, /) -> None: ...
    def regress_box(
        self, frame: int, camera_shift: Vec2, state: TrackState, /
    ) -> tuple[Vec2, Vec2]: ...
    def merge(self, other: Trajectory, /) -> None: ...
    def evict_before(self, frame: int, /) -> None: ...
    def estimate_state(
        self, frame: int, camera_shift: Vec2, horizon: int, live: bool, /
    ) -> TrackState | None: ...

class SignedDistanceField:
    area: float
    def __init__(
        self, geometry: Geometry, visible: Mask | None, predicted: Logits | None, /
    ) -> None: ...

def compute_confidence_areas(
    geometry: Geometry, visible: Mask | None, predicted: Logits, sharpness: float, /
) -> tuple[float, float, float, float]: ...

FusedMask = tuple[tuple[int, int, int], BoxTuple, BoxTuple, NDArray[np.float32]]

class ShapeAlignment:
    def __init__(
        self,
        shapes: list[tuple[SignedDistanceField, Vec2, Vec2, float]],
        center: Vec2,
        visible: SignedDistanceField | None,
        /,
    ) -> None: ...

def fuse_shapes(
    geometry: Geometry,
    alignment: ShapeAlignment,
    visible: SignedDistanceField | None,
    predicted: Logits | None,
    model_weight: float,
    min_thickness: float,
    /,
) -> FusedMask: ...

class RefinerInput:
    region: tuple[int, int, int]
    planes: NDArray[np.float32]
    def __init__(
        self,
        geometry: Geometry,
        alignment: ShapeAlignment,
        shapes: list[tuple[SignedDistanceField | None, Vec2]],
        scalars: list[float],
        /,
    ) -> None: ...

class Refiner:
    def __init__(self, weights: NDArray[np.float32], /) -> None: ...
    def __call__(self, geometry: Geometry, refiner_input: RefinerInput, /) -> FusedMask: ...

class SessionOptions:
    recrop_tolerance: float
    lookahead: int
    shed_load: bool
    def __init__(
        self,
        recrop: bool = ...,
        recrop_tolerance: float = ...,
        stride: int = ...,
        lookahead: int = ...,
        expire_after: int = ...,
        shed_load: bool = ...,
        crop_rule: CropRule = ...,
        length: int = ...,
    ) -> None: ...

def get_subwindow_length(window: int) -> int: ...

class Task:
    session: int
    object_id: int
    pass_number: int
    first_frame: int
    length: int
    output_slot_mask: int
    subwindow_start: int

class Job:
    tasks: list[Task]
    slots: NDArray[np.int32]
    copies: list[tuple[int, int, int]]

class JobRecord:
    tasks: list[Task]
    token_counts: list[int]
    start_time: float
    prepare_end_time: float
    infer_end_time: float
    def __init__(
        self,
        tasks: list[Task],
        token_counts: list[int],
        start_time: float,
        prepare_end_time: float,
        infer_end_time: float,
        /,
    ) -> None: ...

def select_crop_box(state: TrackState, visible: BoxTuple, /) -> BoxTuple: ...
def compute_crops(
    geometry: Geometry, rule: CropRule, boxes: list[BoxTuple], /
) -> list[tuple[int, int, int]]: ...

class WindowResult:
    object_id: int
    shed_flags: int
    frames: tuple[int, int]
    predictions: NDArray[np.int32]
    logits: int

class Scheduler:
    def __init__(
        self, window: int, crop_size: int, max_batch_size: int, staging_bytes: int
    ) -> None: ...
    def open_session(self, geometry: Geometry, options: SessionOptions, /) -> int: ...
    def push_frames(
        self,
        session: int,
        frames: int,
        masks: int,
        camera_shift: list[Vec2],
        observations: NDArray[np.int64],
        /,
    ) -> list[int]: ...
    def finish_input(self, session: int, /) -> None: ...
    def get_buffer_requests(self, session: int, /) -> list[int]: ...
    def retire_object(self, session: int, object_id: int, successor_id: int | None, /) -> None: ...
    def assign_buffers(self, session: int, buffers: list[int], /) -> None: ...
    def set_priority(self, session: int, object_id: int, priority: int, /) -> None: ...
    def can_accept_frames(self, session: int, /) -> bool: ...
    def wait_for_progress(
        self, session: int, finalized_end: int, or_accepting_frames: bool, timeout_seconds: float, /
    ) -> bool: ...
    def pop_results(self, session: int, /) -> tuple[list[WindowResult], int, int]: ...
    def get_busy_seconds(self, session: int, /) -> float: ...
    def close_session(self, session: int, /) -> None: ...
    def is_in_use(self, session: int, /) -> bool: ...
    def pop_job(self, timeout_seconds: float, /) -> Job | None: ...
    def complete_job(
        self, job: Job, slot_boxes: NDArray[np.int32], /
    ) -> list[tuple[int, int, int]]: ...
    def is_job_active(self, job: Job, /) -> bool: ...
    def commit_job(self, job: Job, /) -> None: ...
    def fail_job(self, job: Job, reason: str, /) -> None: ...
    def stop(self, reason: str, /) -> None: ...
    def is_stopped(self) -> bool: ...
    def start_log(self) -> None: ...
    def stop_log(self) -> list[JobRecord]: ...
    def log_job(self, record: JobRecord, /) -> None: ...

class MirroredBuffer:
    def __init__(self, device: int, host: int) -> None: ...

class JobGraphs:
    def __init__(self, prepare: dict[int, int], infer: dict[int, dict[int, int]], /) -> None: ...

class ExecutionContext:
    def __init__(
        self,
        slots: MirroredBuffer,
        token_counts: MirroredBuffer,
        slot_boxes: MirroredBuffer,
        logits: int,
        event: int,
        full_window_graphs: JobGraphs,
        single_frame_graphs: JobGraphs,
        subwindow_graphs: JobGraphs,
    ) -> None: ...

class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        library_path: str,
        context: int,
        io_stream: int,
        compute_stream: int,
        staging: int,
        execution_contexts: list[ExecutionContext],
    ) -> None: ...
    def join(self) -> None: ...
