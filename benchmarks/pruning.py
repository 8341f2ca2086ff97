"""The CIFAR-100 ResNet-56 at half its MACs, beside Torch-Pruning's own recipe at equal steps.

The images are those of hardening.py: the defaults were chosen on the selection split.
"""

import itertools
import json

import torch
import torch_pruning as tp
from common import WORK, audit, cifar100_resnet56, context_of, opened, scores, shared, speedups, spread, table
from overfitted import MODEL, flags

from ncmi_audit.contracts import TrainConfig, TrainOptions

STEPS, BATCH = 3000, 128  # those of our default
PEER_SETTINGS = list(itertools.product((True, False), (0.02, 0.1)))  # global ranking, and the rate


def ours(seed):
    record = audit(f"pruning/ours-{seed}", "compress", shared(MODEL), method="prune", **flags(seed))
    (training,) = record["training"]
    assert (training["steps"], training["settings"]["batch_size"]) == (STEPS, BATCH), "the peer must get as many"
    return record


def halve(network, head, across_layers):
    """As in its own CIFAR benchmark: group norms, in 400 small steps until the MACs are halved."""
    example = torch.zeros(1, 3, 32, 32)
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    steps = {"iterative_steps": 400, "pruning_ratio": 1.0, "global_pruning": across_layers}
    pruner = tp.pruner.GroupNormPruner(network, example, importance, ignored_layers=[head], **steps)
    first, _ = tp.utils.count_ops_and_params(network, example)
    while tp.utils.count_ops_and_params(network, example)[0] > first / 2:
        pruner.step()


def peer(seed, across_layers, lr, steps):
    """Top-1 on the selection and the sign-off images. It trains in the product's loop, with cross-entropy alone."""
    if not (path := WORK / "pruning" / f"peer-{across_layers}-{lr}-{steps}-{seed}.json").exists():
        with opened(shared(MODEL), **flags(seed)) as (job, model):
            context = context_of(job, model, "prune")
            copy = model.trainable()
            halve(copy.module.cpu().eval(), copy.head, across_layers)
            config = TrainConfig(lr=lr, steps=steps, batch_size=BATCH, weight_decay=5e-4)
            context.fit("peer", copy.module, copy.head, config, TrainOptions(loss="ce"))
            pruned = context.subject(copy)
            geometry = model.recipe.geometry
            found = []
            for pixels in (job.spare.selection(geometry), job.images.pixels(job.images.sign_off, geometry)):
                answers = torch.cat(list(pruned.stream(pixels, range(len(pixels.split))))).argmax(1).cpu().numpy()
                found.append(float((answers == model.labels(pixels.split)).mean()))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def best_peer_settings():
    """On the selection images alone: short runs find the best two, and runs of full length settle it."""
    finalists = sorted(PEER_SETTINGS, key=lambda settings: peer(0, *settings, STEPS // 6)[0])[-2:]
    return max(finalists, key=lambda settings: peer(0, *settings, STEPS)[0])


def main():
    default = [ours(seed) for seed in range(3)]
    settings = best_peer_settings()
    rows = {
        "Original": [1 - scores(default[0], 0)["error"]],
        "`prune`": [1 - scores(record)["error"] for record in default],
        f"Torch-Pruning {settings}": [peer(seed, *settings, STEPS)[1] for seed in range(3)],
    }
    table("Half the MACs", ["Model", "Top-1 %"], [[name, spread(each, scale=100)] for name, each in rows.items()])
    print("Times faster:", spread(speedups(cifar100_resnet56(), [record["output"] for record in default])))


if __name__ == "__main__":
    main()
