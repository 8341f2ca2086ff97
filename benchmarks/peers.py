"""What an engineer would write or install instead of each feature. `python peers.py FEATURE TASK.json` runs one.

Each imports only what it needs, since that is part of its time. None writes a report, checks its inputs or searches.
"""

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from common import export
from torch.nn import functional
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, models, transforms

EPOCHS, RATE, TRAIN_BATCH = 2, 1e-4, 32
LEVELS = [level / 255 for level in (0.25, 0.5, 1, 2, 4, 8)]


def pictures(task, split, augment=()):
    resize = [transforms.Resize(256), transforms.CenterCrop(224)] if task.size == 224 else []
    folder = datasets.ImageFolder(
        Path(task.root, split), transforms.Compose([*resize, *augment, transforms.ToTensor()])
    )
    folder.target_transform = [task.classes.index(name) for name in folder.classes].__getitem__
    return folder


def batches(task, split):
    return DataLoader(pictures(task, split), batch_size=task.batch)


def normalise(task):
    return transforms.Normalize(task.mean, task.std)


def architecture(name, classes):
    if name in models.list_models():
        return models.get_model(name, num_classes=classes)
    from ncmi_plugins.models.architectures import BUILT_IN

    return BUILT_IN[name](classes)


def network(task, student=False):
    made = architecture(task.student if student else task.arch, len(task.classes))
    if weights := task.student_weights if student else task.weights:
        made.load_state_dict(torch.load(weights))
    return torch.nn.Sequential(normalise(task), made).eval().to(memory_format=torch.channels_last)


def session(task, path):
    import onnxruntime

    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(runtime.run(None, {"images": normalise(task)(images).numpy()})[0])


@torch.no_grad()
def outputs(task, model, split="test"):
    logits, labels = zip(*((model(images), labels) for images, labels in batches(task, split)), strict=True)
    return torch.cat(logits), torch.cat(labels)


def top1(task, model):
    logits, labels = outputs(task, model)
    return float((logits.argmax(1) == labels).float().mean())


def before_and_after(task, path):
    return top1(task, session(task, task.onnx)), top1(task, session(task, path))


def train(task, model, teacher=None, transform=None):
    """With bfloat16, since this is the loop at its best."""
    augment = [transforms.RandomCrop(task.size, task.size // 8), transforms.RandomHorizontalFlip()]
    loader = DataLoader(pictures(task, "train", augment), TRAIN_BATCH, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for clean, labels in (batch for _ in range(EPOCHS) for batch in loader):
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            logits = model.train()(transform(clean, labels) if transform else clean)
            loss = functional.cross_entropy(logits, labels)
            if teacher:
                with torch.no_grad():
                    target = (teacher(clean) / 4).softmax(1)
                loss = loss + 16 * functional.cross_entropy(logits / 4, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


def score(task):
    return top1(task, session(task, task.onnx))


def audit(task):
    """The same corruptions, attacks and heat maps. Only the images that are classified rightly are attacked."""
    import foolbox
    from captum.attr import IntegratedGradients

    from ncmi_plugins.perturbations.corruptions import CORRUPTIONS, corrupt

    model = network(task).requires_grad_(False)
    found = [top1(task, model)]
    folder = pictures(task, "test")
    chosen = torch.randperm(len(folder), generator=torch.Generator().manual_seed(0))[: task.probed].tolist()
    wrapped = foolbox.PyTorchModel(model, (0, 1), "cpu")
    for images, labels in DataLoader(Subset(folder, chosen), task.batch):
        for name, severity in ((name, severity) for name in CORRUPTIONS for severity in range(3)):
            found.append(model(corrupt(images, name, severity, torch.default_generator)).argmax(1) == labels)
        if (right := model(images).argmax(1) == labels).any():
            for attack in (foolbox.attacks.FGSM(), foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25)):
                found.append(attack(wrapped, images[right], labels[right], epsilons=LEVELS)[2])
    images, labels = next(iter(DataLoader(Subset(folder, chosen), 12)))
    found.append(IntegratedGradients(model).attribute(images, target=labels, n_steps=12, internal_batch_size=12))
    return found


def calibrate(task):
    model = session(task, task.onnx)
    logits, labels = outputs(task, model, "val")
    scale = torch.ones((), requires_grad=True)
    optimizer = torch.optim.LBFGS([scale], line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := functional.cross_entropy(scale * logits, labels)).backward()
        return value

    optimizer.step(loss)
    logits, labels = outputs(task, model)
    return [functional.cross_entropy(factor * logits, labels) for factor in (1, scale)]


def finetune(task):
    model = network(task)
    before = top1(task, model)
    torch.save(train(task, model).state_dict(), Path(task.root, "peer.pt"))
    return before, top1(task, model)


def harden(task):
    original, model = network(task), network(task)

    def attacked(images, labels):
        images = (images + torch.empty_like(images).uniform_(-1, 1) / 255).requires_grad_()
        (slope,) = torch.autograd.grad(functional.cross_entropy(model(images), labels), images)
        return (images + slope.sign() / 255).clamp(0, 1).detach()

    torch.save(train(task, model, original, attacked).state_dict(), Path(task.root, "peer.pt"))
    return top1(task, original), top1(task, model)


def int8(task):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rest = iter(DataLoader(pictures(task, "train"), 8, sampler=range(min(256, len(pictures(task, "train"))))))

        def get_next(self):
            batch = next(self.rest, None)
            return batch and {"images": normalise(task)(batch[0]).numpy()}

    path = Path(task.root, "peer.onnx")
    quantization.quant_pre_process(task.onnx, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)
    return before_and_after(task, path)


def fp16(task):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = Path(task.root, "peer.onnx")
    onnx.save(convert_float_to_float16(onnx.load(task.onnx), keep_io_types=True), path)
    return before_and_after(task, path)


def prune(task):
    import torch_pruning as tp

    original = network(task)
    model = copy.deepcopy(original)
    example = torch.zeros(1, 3, task.size, task.size)
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    tp.pruner.GroupNormPruner(model[1], example, importance, pruning_ratio=0.3, ignored_layers=[model[1].fc]).step()
    return before_and_after(task, export(train(task, model, original)[1], task.size, Path(task.root, "peer.onnx")))


def distil(task):
    student = train(task, network(task, student=True), network(task))
    return before_and_after(task, export(student[1], task.size, Path(task.root, "peer.onnx")))


def monitor(task):
    """The fall in mean confidence."""
    model = session(task, task.onnx)
    return [outputs(task, model, split)[0].softmax(1).amax(1).mean() for split in ("val", "test")]


if __name__ == "__main__":
    feature, task = sys.argv[1:]
    globals()[feature](SimpleNamespace(**json.loads(Path(task).read_text())))
