"""The processes of one run, and collectives on host values. A single process on a CPU imports no torch here."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retina.runtime.errors import convert_memory_errors
from retina.runtime.launcher import is_launched_process

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DistributedContext:
    """Collectives on host values. They run over gloo, so they never wait for a GPU."""

    rank: int = 0
    world_size: int = 1
    host_group: Any = None

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Every process's `value`, on every process."""
        values = [value] * self.world_size
        if self.world_size > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def run_on_main_process[Value](self, function: Callable[[], Value]) -> Value:
        """Runs `function` on rank 0 alone, and returns its result on every process."""
        result: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            import torch.distributed as dist

            dist.broadcast_object_list(result, group=self.host_group)
        return result[0]

    def all_reduce_max(self, *values: float) -> list[float]:
        import torch

        tensor = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group=self.host_group)
        return tensor.tolist()


@contextmanager
def join_process_group(device: "torch.device | str") -> Iterator[DistributedContext]:
    """Joins the processes that were launched together. If one fails, the others raise its message."""
    if str(device).startswith("cuda"):
        import torch

        torch.cuda.set_device(device)
    if not is_launched_process() or os.environ["WORLD_SIZE"] == "1":
        with convert_memory_errors():
            yield DistributedContext()
        return
    from retina.runtime.process_group import open_process_group

    with open_process_group(device) as (rank, world_size, host_group):
        context = DistributedContext(rank, world_size, host_group)
        with convert_memory_errors():
            yield context
        context.all_gather(None)  # a barrier: no process exits while a peer still needs the connection
