"""Captures every shape of job as CUDA graphs, and hands them to the native dispatcher."""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from runtime import _native
from runtime.backends.base import Backend
from runtime.backends.gpu import Gpu
from runtime.backends.gpu_graphs import Graphs
from runtime.errors import BackendError
from runtime.model.wiring import in_turn
from runtime.pipeline.parts import EXCERPT, Excerpts, Stills, excerpts_for, runs_parts
from runtime.pipeline.self_check import check_backend
from runtime.pipeline.stages import Stages
from runtime.pipeline.workspace import Workspace, buckets, new_staging


@dataclass
class JobGraphs:
    prepare: dict[int, int] = field(default_factory=dict)  # by batch
    infer: dict[int, dict[int, int]] = field(default_factory=dict)  # by batch, then bucket


@dataclass
class Lane:
    """The buffers and graphs of one job in flight."""

    space: Workspace
    for_windows: JobGraphs
    for_stills: JobGraphs = field(default_factory=JobGraphs)
    for_excerpts: JobGraphs = field(default_factory=JobGraphs)
    stills: Stills | None = None
    excerpts: Excerpts | None = None


class GraphExecutor:
    jobs_in_flight = 2

    def __init__(self, scheduler: _native.Scheduler, backend: Backend) -> None:
        gpu = backend.device
        assert isinstance(gpu, Gpu)
        self._gpu, self._backend = gpu, backend  # the graphs know their weights only by address
        self._pinned: list[Tensor] = []
        self.graphs = Graphs(gpu)
        try:
            with gpu.computing():
                if backend.name == "cuda":
                    self.graphs.recorder.take_workspaces()
                staged = new_staging(backend)
                self.lanes = [self._capture(staged, i == 0) for i in range(self.jobs_in_flight)]
                self._check(self.lanes[0])
                lanes = [self._for_dispatcher(lane) for lane in self.lanes]
                gpu.wait()
            streams = gpu.io.cuda_stream, gpu.compute.cuda_stream
            self._dispatcher = _native.Dispatcher(
                scheduler, gpu.library, gpu.context, *streams, staged.data_ptr(), lanes
            )
        except BaseException as error:
            self.graphs.close()
            if isinstance(error, _native.DriverError):
                raise BackendError(str(error)) from error
            raise

    def _capture(self, staged: Tensor, is_first: bool) -> Lane:
        """Later lanes have the first one's shapes, so they need no warming."""
        backend = self._backend
        space = Workspace.allocate(backend, staged, backend.largest_batch)
        # One window's products are too small to fill a large GPU, so independent ones overlap.
        # TensorRT's networks cannot, since they share their scratch memory.
        branch = self.graphs.recorder.branch if backend.name == "cuda" else in_turn
        stages = Stages(backend.networks, backend.ops, branch)
        lane = Lane(space, self._graphs_of(stages, space, buckets(backend.config.tokens), is_first))
        if runs_parts(backend):
            lane.stills = Stills(backend, stages, space)
            one_bucket = [lane.stills.backend.config.tokens]
            lane.for_stills = self._graphs_of(lane.stills, space, one_bucket, is_first)
        if excerpts := excerpts_for(backend, stages, space):
            tokens, lane.excerpts = excerpts.backend.config.tokens, excerpts
            two_buckets = sorted({-(-tokens // 4), tokens})
            lane.for_excerpts = self._graphs_of(excerpts, space, two_buckets, is_first)
        return lane

    def _graphs_of(
        self, stages: Stages | Stills | Excerpts, whole: Workspace, sizes: list[int], warm_up: bool
    ) -> JobGraphs:
        gpu, capture, graphs, batch = self._gpu, self.graphs.capture, JobGraphs(), len(whole.slots)
        # Largest first, so that smaller graphs fit in the memory that the pool already has.
        while batch:
            space = whole.first(batch)
            graphs.prepare[batch] = capture(partial(stages.prepare, space), gpu.io, warm_up)
            graphs.infer[batch] = {
                bucket: capture(partial(stages.infer, space, bucket), gpu.compute, warm_up)
                for bucket in reversed(sizes)
            }
            batch //= 2
        return graphs

    def _check(self, lane: Lane) -> None:
        whole = lane.space.first(1)

        def replay(graphs: JobGraphs) -> None:
            self.graphs.replay(graphs.prepare[1], self._gpu.io)
            kept = int(whole.selection.counts[0])
            bucket = min(size for size in graphs.infer[1] if size >= kept)
            self.graphs.replay(graphs.infer[1][bucket], self._gpu.compute)

        check_backend(self._backend, whole, partial(replay, lane.for_windows))
        if lane.stills:
            still = lane.stills.space.first(1)

            def replay_still() -> None:
                whole.slots[:, :2].copy_(still.slots)
                replay(lane.for_stills)

            check_backend(lane.stills.backend, still, replay_still)
        if lane.excerpts:
            excerpt = lane.excerpts.space.first(1)

            def replay_excerpt() -> None:
                """The other frames show nothing, so the views are those of the excerpt alone."""
                start = whole.slots.shape[1] - excerpt.slots.shape[1]
                whole.slots.zero_()[:, start:].copy_(excerpt.slots)
                whole.slots[..., EXCERPT].fill_(start)
                replay(lane.for_excerpts)
                excerpt.logits.copy_(whole.logits[:, start:])
                excerpt.extents.copy_(whole.extents[:, start:])

            check_backend(lane.excerpts.backend, excerpt, replay_excerpt)

    def _for_dispatcher(self, lane: Lane) -> _native.ExecutionContext:
        def mirror(tensor: Tensor) -> _native.MirroredBuffer:
            self._pinned.append(self._gpu.staging(tensor.shape, tensor.dtype))
            return _native.MirroredBuffer(tensor.data_ptr(), self._pinned[-1].data_ptr())

        return _native.ExecutionContext(
            slots=mirror(lane.space.slots),
            token_counts=mirror(lane.space.selection.counts),
            slot_boxes=mirror(lane.space.extents),
            logits=lane.space.logits.data_ptr(),
            event=self.graphs.new_event(),
            full_window_graphs=_native.JobGraphs(lane.for_windows.prepare, lane.for_windows.infer),
            single_frame_graphs=_native.JobGraphs(lane.for_stills.prepare, lane.for_stills.infer),
            subwindow_graphs=_native.JobGraphs(lane.for_excerpts.prepare, lane.for_excerpts.infer),
        )

    def close(self) -> None:
        self._dispatcher.join()
        self.graphs.close()
