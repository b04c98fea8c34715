"""The processes that `accelerate launch` has started, if any."""

from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import get_cpu_distributed_information

LONGEST_WAIT = timedelta(days=7)


class Processes:
    def __init__(self) -> None:
        self.index, self.count = 0, 1
        if get_cpu_distributed_information().world_size > 1:
            state = PartialState(cpu=not torch.accelerator.is_available())
            self.index, self.count = state.process_index, state.num_processes
        if self.count > 1:
            # The default group gives up after minutes, and one process may finish hours before another.
            self.group: Any = torch.distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def owns(self, part: int) -> bool:
        return part % self.count == self.index

    def wait(self) -> None:
        if self.count > 1:
            torch.distributed.barrier(self.group)


@cache
def processes() -> Processes:
    return Processes()
