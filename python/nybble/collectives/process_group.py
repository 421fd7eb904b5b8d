"""A process group of torch.distributed."""

import pickle
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


class TorchGroup:
    def __init__(self, group: dist.ProcessGroup, gpu: int | None) -> None:
        self.process_group, self._gpu = group, gpu
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self._takes_host_tensors = "cpu:" in dist.get_backend_config(group)

    def gather(self, item: T, timeout: float | None = None) -> list[T]:
        if not self._takes_host_tensors:
            items: list[Any] = [None] * self.size
            with torch.cuda.device(self._gpu):  # NCCL carries objects through the current GPU
                dist.all_gather_object(items, item, self.process_group)
            return items
        # all_gather_object has no timeout of its own.
        data = np.frombuffer(pickle.dumps(item), np.uint8)
        sizes = self._gather(np.array([data.size]), timeout)
        parts = self._gather(np.pad(data, (0, int(np.max(sizes)) - data.size)), timeout)
        return [pickle.loads(part) for part in parts]  # which stops at the padding

    def _gather(self, array: Any, timeout: float | None) -> list[Any]:
        parts = [np.empty_like(array) for _ in range(self.size)]
        tensors = list(map(torch.from_numpy, parts))
        work = dist.all_gather(tensors, torch.from_numpy(array), self.process_group, async_op=True)
        work.wait(*([] if timeout is None else [timedelta(seconds=timeout)]))
        return parts
