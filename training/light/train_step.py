"""One optimization step of a light model. On a GPU it is one CUDA graph."""

from collections import deque
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from training.light.batch import Batch
from training.light.model import TrainableModel
from training.light.objective import compute_loss
from training.optimiser import Muon, is_matrix

# By name prefix: multiples of the learning rate for matrices and for other parameters. Pre-trained
# matrices move relative to their own scale. The image encoder is slowest, since it alone knows what
# real objects look like.
_PRETRAINED_RATES = {"observer.image.": (0.4, 1 / 30), "predictor.": (1.5, 1 / 8)}
_NEW_RATES = 1.0, 1 / 2
_NEW_WEIGHT_DECAY = 0.1
_MAX_QUEUED_STEPS = 2  # or the host's clock, and with it the schedule, would run ahead
_EAGER_STEPS = 2  # before the capture: they compile kernels and create the optimizers' state


class TrainStep:
    """Trains `model` on the batches from `build_batch`, whose shapes must not change."""

    def __init__(
        self, model: TrainableModel, build_batch: Callable[[], Batch], learning_rate: float
    ) -> None:
        self._model, self._build_batch = model, build_batch
        self.parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.optimizers: list[torch.optim.Optimizer] = []
        self._peak_rates: list[float] = []
        remaining, device = dict(self.parameters), model.mask_token.device
        is_cuda = device.type == "cuda"
        for prefix, rates in (*_PRETRAINED_RATES.items(), ("", _NEW_RATES)):
            group = [remaining.pop(name) for name in [*remaining] if name.startswith(prefix)]
            matrix_rate, vector_rate = (torch.zeros((), device=device) for _ in range(2))
            matrices, decay = filter(is_matrix, group), 0 if prefix else _NEW_WEIGHT_DECAY
            self.optimizers += [
                Muon(matrices, matrix_rate, decay, model.dtype, relative=bool(prefix)),
                torch.optim.AdamW(
                    [x for x in group if not is_matrix(x)],
                    vector_rate,
                    betas=(0.9, 0.98),
                    weight_decay=0,
                    fused=True,
                    capturable=is_cuda,
                ),
            ]
            self._peak_rates += [learning_rate * x for x in rates]
        self._call_count = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._queued_steps: deque[torch.Event] = deque()
        self._stream = torch.cuda.Stream() if is_cuda else None

    def _run_eagerly(self) -> Tensor:
        batch = self._build_batch()
        self._model.zero_grad()
        loss = compute_loss(self._model(batch), batch)
        torch.autograd.backward(loss)
        for parameter in self.parameters.values():  # one overflow must not ruin a run
            cast(Tensor, parameter.grad).nan_to_num_(0, 0, 0)
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()

    def __call__(self, rate_factor: float) -> Tensor:
        """Take a step at `rate_factor` times the learning rate, and return its scalar loss."""
        for optimizer, peak in zip(self.optimizers, self._peak_rates, strict=True):
            optimizer.param_groups[0]["lr"].fill_(peak * rate_factor)
        self._call_count += 1
        if not self._stream:
            return self._run_eagerly()
        if self._call_count <= _EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                loss = self._run_eagerly()
            torch.cuda.synchronize()
            return loss
        if not self._captured:
            graph = torch.cuda.CUDAGraph()
            # The data loader's thread pins memory meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._captured = graph, self._run_eagerly()
        self._captured[0].replay()
        self._queued_steps.append(torch.cuda.current_stream().record_event())
        if len(self._queued_steps) > _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()
        return self._captured[1].clone()
