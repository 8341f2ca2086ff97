"""Working as one of several processes under torchrun. Alone, every function here does the obvious thing."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ncmi_audit.errors import AuditError

T = TypeVar("T")


_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Within someone else's script, the other processes are not ours to call on."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def active() -> bool:
    return dist.is_available() and dist.is_initialized() and not _alone.get()


def backend_for(device: torch.device) -> str:
    """NCCL needs a GPU for each rank, and Windows has none of it."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    fast = device.type == "cuda" and dist.is_nccl_available() and ranks <= torch.cuda.device_count()
    return "cpu:gloo,cuda:nccl" if fast else "gloo"


@contextmanager
def launched(device: torch.device) -> Iterator["Ranks"]:
    """Join the process group that torchrun describes, if there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or _alone.get():
        yield Ranks()
        return
    # A rank that fails closes its sockets, which ends the others' waits at once; the timeout is for a silent one.
    dist.init_process_group(backend_for(device), timeout=timedelta(hours=2))
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        if not re.search(r"(closed|reset) by peer|Broken pipe", str(error)):
            raise
        raise AuditError("Another process of this job has failed.", "Its own message gives the cause.") from None
    dist.destroy_process_group()


class Ranks:
    """This process's place among those that share a job."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank = rank
        self.count = count
        self.leads = rank == 0

    def shard(self, samples: int, rank: int | None = None) -> range:
        """One rank's contiguous share: no sample is padded in or counted twice."""
        rank = self.rank if rank is None else rank
        return range(samples * rank // self.count, samples * (rank + 1) // self.count)

    def decide(self, choose: Callable[[], T]) -> T:
        """Let the leader choose, so that rounding on different devices cannot split the ranks."""
        return self._from(0, choose() if self.leads else None)

    def gather(self, own: T) -> list[T]:
        """Every rank's, in order, for every rank."""
        return [self._from(rank, own) for rank in range(self.count)]

    def _from(self, rank: int, own: Any) -> Any:
        box = [own]
        if self.count > 1:
            dist.broadcast_object_list(box, rank, device=torch.device("cpu"))
        return box[0]
