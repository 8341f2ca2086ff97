"""Which labels are likely wrong.

A label is taken to be drawn from the model's probabilities at some temperature or, at some rate, to be a slip to any
other class. Both are fitted by maximum likelihood, so a model that is often unsure is not trusted over the labels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_TEMPERATURES = torch.logspace(-1, 1, 41).tolist()
_MOST_NOISE = 0.45
SUSPECT = 0.45  # a posterior a little under a half gives the best balance of precision and recall


def _label_probability(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(1).gather(1, labels[:, None])[:, 0].exp()


@dataclass(frozen=True)
class LabelNoise:
    temperature: float
    rate: float
    classes: int  # that the data has

    def likelihoods(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """Of each label, as a true one and as a slip, from the probability that the model gives it."""
        return (1 - self.rate) * own, self.rate * (1 - own) / (self.classes - 1)

    def posterior(self, logits: Tensor, labels: Tensor) -> Tensor:
        true, slip = self.likelihoods(_label_probability(logits, labels, self.temperature))
        return slip / (true + slip).clamp(min=1e-30)


def _at(temperature: float, logits: Tensor, labels: Tensor, classes: int) -> tuple[float, LabelNoise]:
    """The best rate by expectation-maximisation, with its log-likelihood."""
    own = _label_probability(logits, labels, temperature).double()
    noise = LabelNoise(temperature, 0.05, classes)
    for _ in range(30):
        true, slip = noise.likelihoods(own)
        noise = LabelNoise(temperature, min(_MOST_NOISE, float((slip / (true + slip + 1e-300)).mean())), classes)
    return float((true + slip + 1e-300).log().sum()), noise


def fit_label_noise(logits: Tensor, labels: Tensor, classes: int) -> LabelNoise:
    """The likelihood has one peak in the temperature, so a coarse pass and a fine one find it."""
    scale = max(1e-6, float(logits.clamp(min=-1e4).topk(2).values.diff().abs().median())) / 4

    def best(places: range) -> tuple[int, LabelNoise]:
        fits = {place: _at(scale * _TEMPERATURES[place], logits, labels, classes) for place in places}
        place = max(fits, key=lambda each: fits[each][0] if math.isfinite(fits[each][0]) else -math.inf)
        return place, fits[place][1]

    middle, _ = best(range(2, len(_TEMPERATURES), 5))
    return best(range(max(0, middle - 3), min(len(_TEMPERATURES), middle + 4)))[1]
