"""A stand-in for CUDA graphs on the CPU: it records operators with their arguments, and dispatches them again."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from retina.model.optimization import runner
from retina.model.optimization.apply import optimize_for_export
from retina.runtime import cuda_graphs


def wrap_in_list(value):
    return value if isinstance(value, list | tuple) else [value]


def is_read_back(operator, arguments):
    if operator.overloadpacket.__name__ in ("index", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])  # a mask
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it fixes scalars and addresses, refuses read-backs, and its capture changes no tensor."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._backups = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_read_back(operator, args):
            raise RuntimeError(f"{operator} reads back during a capture")
        if operator.overloadpacket.__name__ == "lift_fresh":
            raise RuntimeError("torch.tensor uploads from the host during a capture")
        for index, parameter in enumerate(operator._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written or parameter.name.startswith("running_"):  # batch norm's schema omits these writes
                self._backups += [(tensor, tensor.clone()) for tensor in wrap_in_list(value) if tensor is not None]
        result = operator(*args, **kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            self.calls.append((operator, args, kwargs, result))
        return result

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        while self._backups:
            tensor, backup = self._backups.pop()
            tensor.data.copy_(backup)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, recorded_result in self.calls:
            result = operator(*args, **kwargs)
            for recorded, tensor in zip(wrap_in_list(recorded_result), wrap_in_list(result), strict=True):
                if isinstance(recorded, torch.Tensor) and tensor is not None and recorded is not tensor:
                    recorded.data.copy_(tensor)


def capture_emulated_graph(function, memory_pool):
    with EmulatedGraph() as graph:
        outputs = function()
    return graph.replay, outputs, memory_pool


def emulate_graphs(monkeypatch):
    """Makes every `GraphRunner` that is created afterward capture and replay on the CPU."""
    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_emulated_graph)
    monkeypatch.setattr(runner, "optimize_for_inference", optimize_for_export)  # dense and without oneDNN, as on CUDA
