"""The smallest member of each family of classifiers, with random weights, for 64×64 images."""

import timm
import torch
from torchvision import models

FAMILIES = {
    "resnet": lambda: timm.create_model("resnet10t", channels=(8, 16, 16, 32), num_classes=5),
    "vgg": lambda: timm.models.vgg.VGG([8, "M", 512, "M", "M"], num_classes=5, mlp_ratio=0.05),
    "mobilenetv3": lambda: models.mobilenet_v3_small(num_classes=5, width_mult=0.25),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
    "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 32, 32], num_classes=5),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
    "convnext": lambda: timm.create_model(
        "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32), num_classes=5, ls_init_value=0.5
    ),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, embed_dim=24, depth=2, num_classes=5),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=5),
}


def build(family):
    torch.manual_seed(0)
    network = FAMILIES[family]()
    with torch.no_grad():  # so that batch norm has statistics, and the outputs depend on the input
        for _ in range(40 * any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())):
            network(torch.randn(4, 3, 64, 64))
    return network.eval()
