"""A new last layer for the data's classes, fitted on the frozen features."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ncmi_audit.contracts import Candidate, Sample, Stage, StageContext, Subject, Trainable, Unsupported
from ncmi_audit.toolkit import track

MOST_IMAGES = 20_000
_INVERSE_PENALTY = 0.03  # on features of unit variance


def head_of(copy: Trainable) -> nn.Linear:
    if copy.head is None or copy.head.out_features == 1:
        raise Unsupported(
            "it does not end in a linear layer with an output for each class", "Give a model that does, or use `train`."
        )
    return copy.head


@torch.no_grad()
def features_of(
    model: Subject, module: nn.Module, head: nn.Linear, batches: Iterable[Sample]
) -> tuple[np.ndarray, np.ndarray]:
    features: list[Tensor] = []
    labels = []
    module.to(model.device).eval()
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1).cpu())):
        for batch in track(batches, "Computing features"):
            module(model.normalise(batch.images.to(model.device)))
            labels.append(batch.labels)
    module.cpu()
    return torch.cat(features).float().numpy(), torch.cat(labels).numpy()


def fit_head(model: Subject, copy: Trainable, batches: Iterable[Sample]) -> None:
    """Logistic regression, written into the copy's head."""
    from sklearn.linear_model import LogisticRegression

    head = head_of(copy)
    features, labels = features_of(model, copy.module, head, batches)
    centre = features.mean(0) * (head.bias is not None)
    scale = float(np.sqrt(features.var(0).mean())) or 1.0
    with warnings.catch_warnings(action="ignore"):  # a head that has not quite converged serves as well
        regression = LogisticRegression(C=_INVERSE_PENALTY, fit_intercept=head.bias is not None, max_iter=300)
        regression.fit((features - centre) / scale, labels)
    weights = regression.coef_ / scale
    biases = regression.intercept_ - weights @ centre
    if len(weights) == 1:  # for two classes it gives only their difference
        weights = np.concatenate([-weights, weights]) / 2
        biases = np.concatenate([-biases, biases]) / 2
    head.out_features = model.outputs
    head.weight = nn.Parameter(torch.zeros(model.outputs, head.in_features))
    head.weight.data[regression.classes_] = torch.from_numpy(weights).float()
    if head.bias is not None:
        head.bias = nn.Parameter(torch.full((model.outputs,), -10.0))  # for a class with no training image
        head.bias.data[regression.classes_] = torch.from_numpy(biases).float()


class NewHead(Stage):
    """Replaces the last layer with one for the data's classes, fitted on frozen features."""

    replaces_classes = True
    needs_training = True

    def check(self, model: Subject) -> None:
        head_of(model.trainable())

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        copy = model.trainable()
        fit_head(model, copy, context.training(MOST_IMAGES))
        yield Candidate("new head", copy, f"A new head for {model.outputs:,} classes was fitted on frozen features.")
