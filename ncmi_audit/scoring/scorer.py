"""Run a subject over a split, once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.data.pixels import Pixels, batched
from ncmi_audit.devices import cores_left_to
from ncmi_audit.distributed import Ranks
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.measures.accumulator import NCMIAccumulator
from ncmi_audit.measures.per_sample import PerSample, examine
from ncmi_audit.progress import track
from ncmi_audit.scoring.store import LogitStore
from ncmi_audit.subject.subject import Subject

_BLOCK_CELLS, _BLOCK_ROWS = 2**22, 8192


@dataclass
class Scored:
    """A subject's outputs on a split."""

    subject: Subject
    pixels: Pixels
    labels: np.ndarray
    store: LogitStore
    sums: NCMIAccumulator

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.store.chunks(self.labels, self.subject.device)

    @cached_property
    def samples(self) -> PerSample:
        return examine(self.chunks(), self.sums, len(self.labels))

    @cached_property
    def leanings(self) -> dict[int, list[tuple[str, float]]]:
        """For each class, the other outputs on which its centroid puts the most mass."""
        classes = self.sums.classes
        top = self.sums.centroids().scatter_(1, classes[:, None], -1).topk(min(3, self.subject.outputs - 1))
        return {
            label: [(self.subject.output_names[index], mass) for index, mass in zip(indices, masses, strict=True)]
            for label, indices, masses in zip(classes.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
        }


def _blocks(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Many batches joined, so that the host waits for the device only now and then."""
    held = []
    rows = 0
    for logits in batches:
        held.append(logits)
        rows += len(logits)
        if rows >= _BLOCK_ROWS or rows * logits.shape[1] >= _BLOCK_CELLS:
            yield torch.cat(held)
            held = []
            rows = 0
    if held:
        yield torch.cat(held)


def _stream(subject: Subject, pixels: Pixels, shard: range) -> Iterator[Tensor]:
    """Images that settled the preprocessing are not run again."""
    if not (subject.tried and subject.tried.split is pixels.split):
        return subject.stream(pixels, shard)
    known = subject.tried.logits
    fresh = chain.from_iterable(subject.stream(pixels, [index for index in shard if index not in known]))
    rows = (known[index] if index in known else next(fresh) for index in shard)
    return (torch.stack(list(islice(rows, len(part)))) for part in batched(shard, subject.batch_size))


def logits_of(
    subject: Subject,
    pixels: Pixels,
    shard: range,
    scratch: Path,
    observe: Callable[[Tensor, int], None] = lambda *_: None,
) -> LogitStore:
    """`observe` is shown each block of logits on its device, with the index of its first image."""
    store = LogitStore(scratch, subject.outputs)
    batches = track(_stream(subject, pixels, shard), f"Scoring {subject.name}", -(-len(shard) // subject.batch_size))
    with cores_left_to(subject.model.facts.execution_provider):
        for logits in _blocks(batches):
            start = shard.start + store.rows
            observe(logits, start)
            logits = logits.cpu()
            if broken := (~logits.amax(1).isfinite()).nonzero()[:, 0].tolist():
                raise AuditError(
                    f"{subject.entry.source} gives NaN or infinite outputs for "
                    f"{listing(pixels.split.ids[start + row] for row in broken)}.",
                    "Check its weights, and for a half-precision model whether it overflows.",
                )
            store.append(logits)
    return store


def score(subject: Subject, pixels: Pixels, scratch: Path, ranks: Ranks) -> Scored:
    """Under torchrun each rank scores its shard; the leader ends up with all the logits."""
    labels = subject.labels(pixels.split)
    sums = NCMIAccumulator(np.unique(labels).tolist(), trusted=True)
    sums.allocate(subject.outputs, subject.device)

    def add(logits: Tensor, start: int) -> None:
        sums.update(logits, torch.from_numpy(labels[start : start + len(logits)]))

    store = logits_of(subject, pixels, ranks.shard(len(labels)), scratch, add)
    if ranks.count > 1:
        sums.sync()
        _collect(store, len(labels), ranks)
    return Scored(subject, pixels, labels, store, sums)


def _collect(store: LogitStore, samples: int, ranks: Ranks) -> None:
    """Send the shards to the leader in pieces: the machines need share no disk."""
    step = max(1, _BLOCK_CELLS // store.outputs)
    for sender in range(1, ranks.count) if ranks.leads else [ranks.rank]:
        rows = len(ranks.shard(samples, sender))
        for start in range(0, rows, step):
            if ranks.leads:
                piece = torch.empty(min(step, rows - start), store.outputs)
                torch.distributed.recv(piece, sender)
                store.append(piece)
            else:
                torch.distributed.send(store.read(start, start + step), 0)
