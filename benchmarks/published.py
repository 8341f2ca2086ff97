"""Hold our figures against those that Yang et al. published (arXiv 2309.09123).

published.py imagenet VAL    all 18 models, on ImageNet's validation set as WordNet-id folders
published.py photos          seven timm models on the 540 photos
published.py cifar10         six CIFAR-10 models
"""

import sys
from pathlib import Path

from common import WORK, audit, scores, shared, table

# torchvision's names, with the published CMI, Γ, NCMI and error.
PUBLISHED = {
    "resnet18": (0.999, 9.891, 0.101, 0.302),
    "resnet34": (0.902, 9.919, 0.090, 0.266),
    "resnet50": (0.815, 9.929, 0.082, 0.238),
    "resnet101": (0.779, 9.948, 0.078, 0.226),
    "resnet152": (0.749, 9.953, 0.075, 0.216),
    "vgg11": (0.959, 9.899, 0.096, 0.296),
    "vgg13": (0.930, 9.909, 0.094, 0.284),
    "vgg16": (0.878, 9.925, 0.088, 0.266),
    "vgg19": (0.860, 9.930, 0.086, 0.257),
    "alexnet": (1.331, 9.830, 0.135, 0.434),
    "efficientnet_b0": (0.692, 9.433, 0.073, 0.220),
    "efficientnet_b1": (0.661, 9.114, 0.072, 0.213),
    "efficientnet_b2": (0.639, 9.224, 0.069, 0.193),
    "efficientnet_b3": (0.627, 9.365, 0.067, 0.180),
    "wide_resnet50_2": (0.749, 9.935, 0.075, 0.215),
    "wide_resnet101_2": (0.734, 9.937, 0.073, 0.211),
    "mobilenet_v3_small": (1.088, 9.898, 0.110, 0.323),
    "mobilenet_v3_large": (0.922, 9.956, 0.092, 0.259),
}
# Each timm model, and the published row that has the same weights.
PHOTOS = {
    "resnet18.tv_in1k": "resnet18",
    "resnet34.tv_in1k": "resnet34",
    "resnet50.tv_in1k": "resnet50",
    "efficientnet_b0.ra_in1k": "efficientnet_b0",
    "mobilenetv3_small_100.lamb_in1k": None,
    "resnet18.a1_in1k": None,
    "resnet50.a1_in1k": None,
}


def torchvision_source(name):
    """The first weights of each. The published errors of the VGGs are those of the batch-norm ones."""
    return f"torchvision:{name}{'_bn' * name.startswith('vgg')}.IMAGENET1K_V1"


def show(record, published):
    body = []
    for place, (model, row) in enumerate(zip(record["models"], published, strict=True)):
        ours = [scores(record, place)[field] for field in ("cmi", "gamma", "ncmi", "error")]
        cells = [f"{value:.3f}" + (f" ({PUBLISHED[row][i]:.3f})" if row else "") for i, value in enumerate(ours)]
        body.append([model["name"], *cells, f"{scores(record, place)['gamma_exact']:.2f}"])
    table(
        "Ours (published, on all of ImageNet's validation set)", ["Model", "CMI", "Γ", "NCMI", "Error", "Exact Γ"], body
    )

    def cell(found):
        low, high = found["pearson_interval"]
        return f"{found['pearson']:.2f} ({low:.2f} to {high:.2f}) / {found['spearman']:.2f}"

    body = [[c["outcome"], c["n"], cell(c["ncmi"]), cell(c["rival"])] for c in record["correlations"] if c["ncmi"]]
    table("Pearson (95 %) / Spearman across models", ["Outcome", "n", "NCMI", "Cross-entropy"], body)


def main(which="", validation_set=None):
    if which == "imagenet" and validation_set:
        show(
            audit("published/imagenet", "run", *map(torchvision_source, PUBLISHED), data=validation_set, probes="none"),
            PUBLISHED,
        )
    elif which == "photos":
        flags = {"data": shared("data/photos"), "probes": "corruptions", "probe_samples": 60}
        show(audit("published/photos", "run", *(f"timm:{name}" for name in PHOTOS), **flags), PHOTOS.values())
    elif which == "cifar10":
        here, config = Path(__file__).parent.absolute(), WORK / "cifar10.toml"
        WORK.mkdir(parents=True, exist_ok=True)
        config.write_text(
            (here / "cifar10.toml")
            .read_text()
            .replace("DATA/", f"{shared('')}/")
            .replace("zero_padded", f"{here}/zero_padded")
        )
        show(audit("published/cifar10", "run", config=config, probe_samples=300), [None] * 6)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
