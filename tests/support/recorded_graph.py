"""A fake CUDA graph on CPU tensors, for code with a backward pass, which the fake GPU cannot run.

Like a real graph, it repeats the captured operations on the same memory with the same host values.
"""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.strict_device import _WAITS_FOR_A_VALUE, tensors_in


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replay_count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in _WAITS_FOR_A_VALUE, f"{operation} in a capture"
        assert operation is not torch.ops.aten.lift_fresh.default, "an upload in a capture"
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, tensors_in(result)))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a real capture, this one did the work
            return
        for operation, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tensors_in(operation(*args, **kwargs)), strict=True):
                output.copy_(value)


def install_recorded_graph(monkeypatch):
    """Return the graph that `torch.cuda.CUDAGraph` gives from now on."""
    graph = RecordedGraph()
    replacements = {
        "CUDAGraph": lambda: graph,
        "graph": lambda graph, **_: graph,
        "stream": lambda _: nullcontext(),
        "synchronize": Mock(),
        "current_stream": Mock(),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    return graph
