"""Our PGD against foolbox's, at ten steps, on the same network and images."""

import foolbox
import numpy as np
import torch
from common import rows, seconds, shared, table
from torchvision.transforms import Normalize

from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_plugins.models.architectures import BUILT_IN
from ncmi_plugins.perturbations.attacks import pgd


def main():
    files, labels, _ = rows("cifar10", "test")
    chosen = np.random.default_rng(0).permutation(len(files))[:500]
    images = torch.from_numpy(np.stack([Geometry((32, 32)).apply(open_picture(files[i], "")) for i in chosen])) / 255
    labels, network = torch.from_numpy(labels[chosen]).long(), BUILT_IN["resnet20"](10)
    network.load_state_dict(torch.load(shared("models/cifar10_resnet20.pt")))

    model = (
        torch.nn.Sequential(Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)), network)
        .eval()
        .requires_grad_(False)
    )
    peer, wrapped = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25), foolbox.PyTorchModel(model, (0, 1), "cpu")
    attacks = {
        "ours": lambda epsilon: pgd(model, images, labels, epsilon, 10, lambda x, y: model(x).argmax(1) != y, 50),
        "foolbox": lambda epsilon: torch.cat(
            [peer.run(wrapped, x, y, epsilon=epsilon) for x, y in zip(images.split(50), labels.split(50), strict=True)]
        ),
    }

    def result(attack, epsilon):
        found = []
        time = seconds(lambda: found.append(attack(epsilon)))
        return (model(found[0]).argmax(1) == labels).float().mean(), time

    torch.manual_seed(0)
    body = []
    for level in (0.5, 1, 2):
        (ours, quick), (theirs, slow) = (result(attack, level / 255) for attack in attacks.values())
        body.append([f"{level}/255", f"{100 * ours:.1f}", f"{100 * theirs:.1f}", f"{slow / quick:.2f}"])
    table("PGD on 500 CIFAR-10 images", ["ε", "Top-1 % left by ours", "By foolbox", "Times as fast"], body)


if __name__ == "__main__":
    main()
