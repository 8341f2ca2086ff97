"""ResNet-20 with He et al.'s parameter-free shortcuts, as an example of `--arch file.py:function`."""

from torch import nn

from ncmi_plugins.models.architectures import ResNet


class ZeroPadded(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))


class Network(ResNet):
    def __init__(self, num_classes):
        super().__init__(20, num_classes)
        self.layer2[0].downsample = self.layer3[0].downsample = ZeroPadded()
        self.linear = self.fc  # the name that the checkpoint has for its head
        del self.fc

    def forward(self, x):
        return self.linear(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))).mean((2, 3)))
