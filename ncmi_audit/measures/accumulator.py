"""NCMI and its companions in one pass.

With P_j the softmax of sample j, and S_c = Σ P_j and T_c = Σ ln P_j over class c:

    n_c·CMI_c          = Σ_j P_j·ln P_j − S_c·ln(S_c / n_c)
    n_c(n − n_c)·Γ_c   = −S_c·(Σ_d T_d − T_c)

The sums add across batches and processes. They are float64 tables of (classes) × (outputs).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ncmi_audit import limits
from ncmi_audit.errors import AuditError
from ncmi_audit.measures.statistics import wilson_interval
from ncmi_audit.record import Measures

LOG_FLOOR = -10.0
_BLOCK_CELLS = 2**17  # the float64 temporaries of a block stay in cache
_SCALARS = ("samples", "errors", "top5_errors", "expected_errors", "cross_entropy", "negentropy")
NOT_LOGITS = "These are probabilities, not logits: each row sums to 1.", "Pass their log, as in probabilities.log()."


def like_probabilities(scores: Tensor) -> Tensor:
    """For each row."""
    return (scores.amin(1) >= 0) & ((scores.sum(1, dtype=torch.float32) - 1).abs() < 0.02)


class NCMIAccumulator:
    """Feed it logits batch by batch with `update`, then call `compute`.

    The sums live on the device of the first batch, and `update` never waits for that device.

    Args:
        classes: The labels that can occur. This saves memory when a model has many more outputs than the data has
            classes.
        trusted: Take rows that lie in [0, 1] and sum to 1 for logits all the same.

    Raises:
        AuditError: From `update`, for the wrong shapes. From `compute`, for no samples, NaN logits, probabilities in
            place of logits, or labels that are no output's index.

    Example:
        sums = NCMIAccumulator()
        for images, labels in loader:
            sums.update(model(images), labels)
        print(sums.compute().ncmi)
    """

    def __init__(self, classes: Sequence[int] | None = None, trusted: bool = False) -> None:
        self._trusted = trusted
        self._classes = None if classes is None else sorted({int(label) for label in classes})
        self.sums: dict[str, Tensor] = {}

    def reset(self) -> None:
        self.sums = {}

    def allocate(self, outputs: int, device: torch.device) -> None:
        """Make the empty sums. `update` does so itself; a process that may see no batch does it before `sync`."""
        classes = range(outputs) if self._classes is None else self._classes
        limits.check_table(len(classes), outputs)
        self.classes = torch.tensor(classes, device=device)
        # Labels outside `classes` land in a spare last row, so that checking them costs no synchronisation.
        self._row_of = torch.full((outputs + 2,), len(classes), device=device)
        self._row_of[self.classes + 1] = torch.arange(len(classes), device=device)
        shape = (len(classes) + 1, outputs)
        self.sums = {name: torch.zeros(shape, dtype=torch.float64, device=device) for name in ("p", "log", "floored")}
        self.sums["scalars"] = torch.zeros((shape[0], len(_SCALARS)), dtype=torch.float64, device=device)
        self.sums["probabilities"] = torch.zeros((), dtype=torch.float64, device=device)  # rows that look so

    def rows(self, labels: Tensor) -> Tensor:
        return self._row_of[(labels + 1).clamp(0, len(self._row_of) - 1)]

    @torch.no_grad()
    def update(self, logits: Tensor, labels: Tensor) -> None:
        """`logits` is N×C; pass `probabilities.log()` if that is what you have. `labels` holds N output indices."""
        logits = torch.as_tensor(logits)
        labels = torch.as_tensor(labels).to(logits.device, torch.int64, non_blocking=logits.is_cuda)
        if logits.ndim != 2 or logits.shape[1] < 2 or labels.shape != logits.shape[:1]:
            raise AuditError(
                f"Got logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)}.",
                "Give N×C logits, with C at least 2, and N class indices.",
            )
        if not self.sums:
            self.allocate(logits.shape[1], logits.device)
        if not self._trusted:
            self.sums["probabilities"] += like_probabilities(logits).sum()
        step = max(1, (_BLOCK_CELLS * 64 if logits.is_cuda else _BLOCK_CELLS) // logits.shape[1])
        for start in range(0, len(labels), step):
            self._add(logits[start : start + step], labels[start : start + step])

    def _add(self, logits: Tensor, labels: Tensor) -> None:
        rows = self.rows(labels)
        labels = labels.clamp(0, logits.shape[1] - 1)[:, None]
        log_p = logits.double().log_softmax(1)
        p = log_p.exp()
        true_log_p = log_p.gather(1, labels)[:, 0]
        wrong = logits.argmax(1) != labels[:, 0]
        outside_top5 = wrong & (logits.topk(min(5, logits.shape[1]), sorted=False).indices != labels).all(1)
        self.sums["p"].index_add_(0, rows, p)
        self.sums["log"].index_add_(0, rows, log_p)
        negentropy = torch.linalg.vecdot(p, log_p.clamp_(min=-1e4))  # the clamp makes 0·ln 0 = 0
        self.sums["floored"].index_add_(0, rows, log_p.clamp_(min=LOG_FLOOR))
        scalars = (torch.ones_like(negentropy), wrong, outside_top5, 1 - true_log_p.exp(), -true_log_p, negentropy)
        self.sums["scalars"].index_add_(0, rows, torch.stack(scalars, 1))

    def merge(self, other: "NCMIAccumulator") -> None:
        """Add the sums of an accumulator that saw other samples, of the same classes or of others."""
        if not other.sums:
            return
        outputs = other.sums["p"].shape[1]
        if self.sums and self.sums["p"].shape[1] != outputs:
            raise AuditError("The two accumulators saw different numbers of outputs.", "Merge only one model's sums.")
        parts = [(each.classes, each.sums) for each in (self, other) if each.sums]
        if self._classes is not None:
            self._classes = sorted({*self._classes, *other.classes.tolist()})
        device = parts[0][0].device
        self.allocate(outputs, device)
        for classes, sums in parts:
            rows = self.rows(torch.cat([classes, classes.new_tensor([-1])]).to(device))
            for name, table in sums.items():
                if table.ndim:
                    self.sums[name].index_add_(0, rows, table.to(device))
                else:
                    self.sums[name] += table.to(device)

    def sync(self) -> None:
        """Add up the sums of all torch.distributed ranks. Call it once, on every rank, before `compute`."""
        for table in self.sums.values():
            torch.distributed.all_reduce(table)

    @property
    def counts(self) -> Tensor:
        return self.sums["scalars"][:-1, 0]

    def centroids(self) -> Tensor:
        """Q_c, a row for each of `classes`."""
        return self.sums["p"][:-1] / self.counts.clamp(min=1)[:, None]

    def compute(self) -> Measures:
        totals = self._class_totals().sum(0)
        samples = int(totals[0])
        return self._measures(totals.tolist(), samples**2)

    def per_class(self) -> dict[int, Measures]:
        """The measures of each class that was seen, by label."""
        totals = self._class_totals()
        samples = float(totals[:, 0].sum())
        return {
            label: self._measures(row, row[0] * (samples - row[0]))
            for label, row in zip(self.classes.tolist(), totals.tolist(), strict=True)
            if row[0]
        }

    def _class_totals(self) -> Tensor:
        """For each class: the scalar sums, n_c·CMI_c, the two sums of H over its pairs, and n_c − 1."""
        if not self.sums or not self.sums["scalars"][:, 0].any():
            raise AuditError("No samples were added.", "Call update(logits, labels) first.")
        if self.sums["scalars"][-1, 0]:
            raise AuditError("Some labels are not among the classes.", "Labels are output indices, from 0 to C − 1.")
        if self.sums["probabilities"] == self.counts.sum():
            raise AuditError(*NOT_LOGITS)
        scalars = self.sums["scalars"][:-1]
        p = self.sums["p"][:-1]
        if scalars.isnan().any():
            raise AuditError("Some logits are NaN or +inf.", "Check the model and its inputs.")
        divergence = scalars[:, 5] - torch.xlogy(p, p).sum(1) + torch.xlogy(self.counts, self.counts)
        separations = [_separation(p, self.sums[name][:-1]) for name in ("floored", "log")]
        others = torch.stack([divergence.clamp(min=0), *separations, (self.counts - 1).clamp(min=0)], 1)
        return torch.cat([scalars[:, :5], others], 1)

    def _measures(self, totals: list[float], pairs: float) -> Measures:
        n, errors, top5_errors, expected, cross_entropy, divergence, floored, exact, repeats = totals
        outputs = self.sums["p"].shape[1]
        # A lone image is its own centroid, so its CMI of zero says nothing.
        cmi = divergence / n if repeats else None
        gamma, gamma_exact = (total / pairs if pairs and total > 0 else None for total in (floored, exact))
        if gamma_exact == float("inf"):
            gamma_exact = None
        return Measures(
            samples=int(n),
            error=errors / n,
            error_interval=wilson_interval(errors, n),
            top5_error=top5_errors / n if outputs > 5 else None,
            expected_error=expected / n,
            cross_entropy=cross_entropy / n,
            error_bound=outputs * cross_entropy / n,
            cmi=cmi,
            gamma=gamma,
            ncmi=cmi / gamma if cmi is not None and gamma else None,
            gamma_exact=gamma_exact,
            ncmi_exact=cmi / gamma_exact if cmi is not None and gamma_exact else None,
        )


def _separation(p: Tensor, logs: Tensor) -> Tensor:
    """For each class, Σ H(P_j, P_k) over j in it and k outside it."""
    zero = logs.isinf()
    others = logs.masked_fill(zero, 0)
    others = others.sub_(others.sum(0))
    # Infinite where the class puts mass on an output to which a sample of another class gave exactly none.
    zeros = zero.sum(0)
    infinite = ((p > 0) & torch.where(zero, zeros > 1, zeros > 0)).any(1)
    return others.mul_(p).sum(1).masked_fill(infinite, float("inf"))


def measure(logits: Tensor, labels: Tensor) -> Measures:
    """The measures of logits that fit in memory."""
    accumulator = NCMIAccumulator(labels.unique().tolist(), trusted=True)
    accumulator.update(logits, labels)
    return accumulator.compute()
