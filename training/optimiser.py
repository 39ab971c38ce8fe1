"""Muon (Jordan et al., 2024). PyTorch's takes no convolutions, and works only in bf16."""

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9


class Muon(torch.optim.Optimizer):
    """Steps along the nearest orthogonal matrix to the momentum.

    A step has an RMS of `0.2 * lr`, like Adam's. With `relative`, it has `lr` times the RMS of its
    row instead, which suits pre-trained matrices whose rows differ widely in scale. `lr` may be a
    tensor on the parameters' device, so that a CUDA graph can follow a schedule.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float | Tensor,
        weight_decay: float,
        dtype: torch.dtype,
        relative: bool = False,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.dtype, self.relative = dtype, relative

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # so that many small matrices share their products
            for parameter in group["params"]:
                by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                values = torch.stack(parameters).flatten(2)
                rms = values.square().mean(2, keepdim=True).sqrt() if self.relative else 0.2
                step_size = group["lr"] * rms * max(values.shape[1:]) ** 0.5
                values *= 1 - group["lr"] * group["weight_decay"]
                values -= step_size * _orthogonal(self._update_momentum(parameters)).float()
                torch._foreach_copy_(
                    parameters, values.unflatten(2, parameters[0].shape[1:]).unbind()
                )

    def _update_momentum(self, parameters: list[Tensor]) -> Tensor:
        for parameter in parameters:
            if "momentum" not in (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
        gradients = [cast(Tensor, x.grad) for x in parameters]
        momenta = [self.state[x]["momentum"] for x in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        return torch.stack(directions).to(self.dtype).flatten(2)


def _orthogonal(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT.contiguous()).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def is_matrix(parameter: Tensor) -> bool:
    """Whether Muon updates `parameter`. AdamW takes vectors, and layers with few outputs."""
    return parameter.ndim > 1 and len(parameter) > 8


def optimisers_for(
    student: nn.Module, rate: float, dtype: torch.dtype = torch.float32
) -> list[torch.optim.Optimizer]:
    """For the paper's architecture. Low-rank updates of pre-trained weights move more slowly."""
    trained = {name: x for name, x in student.named_parameters() if x.requires_grad}
    matrices = {name for name, x in trained.items() if is_matrix(x)}
    new = {name for name in matrices if name.startswith(("head", "probe"))}
    groups = (new, 1, 0.1), (matrices - new, 0.5, 0.02)
    return [
        *(
            Muon([trained[name] for name in sorted(names)], rate * pace, decay, dtype)
            for names, pace, decay in groups
            if names
        ),
        torch.optim.AdamW(
            [x for name, x in trained.items() if name not in matrices],
            rate / 2,
            weight_decay=0,
            fused=True,
        ),
    ]
