"""The loop that people write: ImageFolder, DataLoader and ONNX Runtime, for top-1 alone. A yardstick for speed.py."""

import sys

import onnxruntime
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

model, folder, mean, std, workers = sys.argv[1:]
normalise = transforms.Normalize(*([float(value) for value in text.split(",")] for text in (mean, std)))
images = datasets.ImageFolder(folder, transforms.Compose([transforms.ToTensor(), normalise]))
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
name, right = session.get_inputs()[0].name, 0
for batch, labels in DataLoader(images, batch_size=256, num_workers=int(workers)):
    for image, label in zip(batch.numpy(), labels.tolist(), strict=True):  # the graph's batch is fixed at 1
        right += session.run(None, {name: image[None]})[0].argmax() == label
print(right / len(images))
