"""The learning process: measures on a fixed sample of training images, as training goes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.data.pixels import Pixels
from ncmi_audit.data.sampling import balanced_subset
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.record import Epoch

_SAMPLES, _PER_CORNER = 500, 40


class Monitor:
    def __init__(self, pixels: Pixels, labels: np.ndarray, predict: Callable[[Tensor], Tensor], seed: int) -> None:
        self._predict = predict
        indices = balanced_subset(labels, _SAMPLES, seed)
        self.images = pixels.batch(indices)
        self.labels = torch.from_numpy(labels[indices])
        self.corners = self._most_entangled(predict(self.images))
        members = [np.flatnonzero(labels == label)[:_PER_CORNER] for label in self.corners]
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
        logits = self._predict(self.images)
        if not logits.amax(1).isfinite().all():
            return None
        now = measure(logits, self.labels)
        triangle = []
        if self._corner_images is not None:
            shares = self._predict(self._corner_images)[:, self.corners].clamp(min=-1e4).softmax(1)
            triangle = shares.double().round(decimals=3).tolist()
        return Epoch(epoch=epoch, error=now.error, cmi=now.cmi, gamma=now.gamma, ncmi=now.ncmi, triangle=triangle)
