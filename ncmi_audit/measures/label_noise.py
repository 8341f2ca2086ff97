"""Which labels are likely wrong.

A label is taken to be drawn from the model's probabilities at some temperature or, at some rate, to be a slip to any
other class. Both are fitted by maximum likelihood, so a model that is often unsure is not trusted over the labels.
"""

import math
from dataclasses import dataclass

from torch import Tensor

_TEMPERATURES = (0.1, 10.0)  # times a quarter of the usual gap between the two highest logits
_MOST_NOISE = 0.45
SUSPECT = 0.3  # below a half, since the fitted temperature explains some slips away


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
    """The likelihood has one peak in the temperature, so each pass searches more finely around the last one's best."""
    scale = max(1e-6, float(logits.clamp(min=-1e4).topk(2).values.diff().abs().median())) / 4
    low, high = (math.log(scale * end) for end in _TEMPERATURES)
    step = (high - low) / 6
    fits = [_at(math.exp(low + step * place), logits, labels, classes) for place in range(7)]
    for _ in range(6):
        step /= 2
        _, best = max(fits, key=lambda fit: fit[0])
        fits += [_at(best.temperature * math.exp(sign * step), logits, labels, classes) for sign in (-1, 1)]
    return max(fits, key=lambda fit: fit[0])[1]
