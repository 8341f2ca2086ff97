"""A whole split, decoded, in a device's memory."""

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.data.pixels import Pixels, batched, unit_pixels
from ncmi_audit.distributed import Ranks
from ncmi_audit.progress import track


def resident(pixels: Pixels, device: torch.device, room: int, ranks: Ranks) -> Tensor | None:
    """None if it would take more than `room` bytes. Each rank decodes a share, and gets the rest from the others."""
    count = len(pixels.split)
    if not ranks.decide(lambda: count * pixels.one(0).nbytes <= room):
        return None
    parts = batched(np.array(ranks.shard(count)), 256)
    own = [images.to(device) for images in track(pixels.decoded(parts), "Loading training images", len(parts))]
    if any(ranks.gather(any(images.is_floating_point() for images in own))):
        own = [unit_pixels(images) for images in own]
    table = torch.empty(count, *pixels.geometry.shape, dtype=own[0].dtype, device=device)
    for rank in range(ranks.count):
        shard = ranks.shard(count, rank)
        rows = table[shard.start : shard.stop]
        if rank == ranks.rank:
            torch.cat(own, out=rows)
        if ranks.count > 1:
            torch.distributed.broadcast(rows, rank)
    return table
