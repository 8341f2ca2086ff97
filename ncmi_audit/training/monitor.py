"""The learning process: measures on a fixed sample of training images, as training goes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.data.pixels import Pixels
from ncmi_audit.data.sampling import balanced_subset
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.record import Epoch

_FEWEST, _MOST = 120, 500
_PER_CORNER = 0.08  # of the sample
_TRAINED_PER_WATCHED = 8


class Monitor:
    """`between` is the number of images that are trained on between two looks, which must cost little beside them."""

    def __init__(
        self, pixels: Pixels, labels: np.ndarray, predict: Callable[[Tensor], Tensor], seed: int, between: int
    ) -> None:
        self._predict = predict
        size = min(_MOST, max(_FEWEST, between // _TRAINED_PER_WATCHED))
        indices = balanced_subset(labels, size, seed)
        self.images = pixels.batch(indices)
        self.labels = torch.from_numpy(labels[indices])
        self._first = predict(self.images)
        self.growth = 1.0  # of the largest logit, at the latest look
        self.corners = self._most_entangled(self._first)
        members = [np.flatnonzero(labels == label)[: round(_PER_CORNER * size)] for label in self.corners]
        self.corner_labels = [corner for corner, own in enumerate(members) for _ in own]
        self._corner_images = pixels.batch(np.concatenate(members)) if members else None

    def _most_entangled(self, logits: Tensor) -> list[int]:
        """The three classes that put the most probability on one another at the start."""
        classes = self.labels.unique()
        if len(classes) < 3:
            return []
        p = logits.softmax(1)[:, classes]
        shared = torch.stack([p[self.labels == label].mean(0) for label in classes])
        shared = (shared + shared.T).fill_diagonal_(-10)
        first, second = divmod(int(shared.argmax()), len(classes))
        return classes[[first, second, int((shared[first] + shared[second]).argmax())]].tolist()

    def observe(self, epoch: float) -> Epoch | None:
        """None if the model no longer gives numbers."""
        logits = self._predict(self.images) if epoch else self._first
        if not logits.amax(1).isfinite().all():
            return None
        self.growth = float(logits.amax() / self._first.amax().clamp(min=1))
        now = measure(logits, self.labels)
        triangle = []
        if self._corner_images is not None:
            shares = self._predict(self._corner_images)[:, self.corners].clamp(min=-1e4).softmax(1)
            triangle = shares.double().round(decimals=3).tolist()
        return Epoch(epoch=epoch, error=now.error, cmi=now.cmi, gamma=now.gamma, ncmi=now.ncmi, triangle=triangle)
