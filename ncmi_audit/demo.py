"""The demo: tiny models on scikit-learn's digits, taken through the ordinary commands."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ncmi_audit.jobs.compress import compress
from ncmi_audit.jobs.learn import finetune, train
from ncmi_audit.jobs.run import run
from ncmi_audit.jobs.sign_off import Outcome
from ncmi_audit.jobs.workspace import claim, default_folder, open_workspace
from ncmi_audit.progress import say
from ncmi_audit.settings import Settings, combine, command_line

_EPOCHS = (8, 4, 3, 2, 1.5)  # five models, so that there are enough for a correlation


def write_digits(root: Path) -> None:
    digits = load_digits()
    parts = train_test_split(np.arange(len(digits.target)), test_size=0.35, stratify=digits.target, random_state=0)
    for split, indices in zip(("train", "val"), parts, strict=True):
        for index in indices:
            path = root / split / str(digits.target[index]) / f"{index:04d}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((digits.images[index] * 255 / 16).round().astype(np.uint8)).save(path)


def run_demo(out: Path | None, device: str) -> Iterator[Outcome]:
    folder = out or default_folder("demo")
    with open_workspace(folder, named_by_user=bool(out)):  # refuses a folder that is not safe to write
        folder = out or claim(folder)
    write_digits(folder / "digits")

    def step(work: Callable[[Settings, str], Outcome | None], *models: Path, **flags: Any) -> Outcome:
        sources, flags = list(map(str, models)), {"data": folder / "digits" / "val", "device": device} | flags
        command = command_line(work.__name__, sources, flags)
        say(f"$ {command}")
        outcome = work(combine({}, flags, sources), command)
        assert outcome
        return outcome

    models = [folder / "models" / f"cnn-{epochs}-epochs.onnx" for epochs in _EPOCHS]
    with tempfile.TemporaryDirectory() as scratch:
        for epochs, model in zip(_EPOCHS, models, strict=True):
            step(
                train,
                arch="small-cnn",
                epochs=epochs,
                loss="ce",
                probes="none",
                output=model,
                out=Path(scratch, "report"),
            )
    yield step(finetune, models[2], lam=0.1, beta=0.05, epochs=4, control=True, probes="none", out=folder / "finetune")
    yield step(compress, models[0], method="int8", probes="none", out=folder / "compress")
    yield step(run, *models, out=folder, probe_samples=200)
