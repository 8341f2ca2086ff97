"""The demo: tiny models on scikit-learn's digits, taken through the ordinary commands.

`--help` imports this, so whatever is heavy is imported where it is used.
"""

import io
import shlex
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import click

_EPOCHS = (8, 4, 3, 2, 1.5)  # five models, so that there are enough for a correlation
_GATE_FAILED = 3


def write_digits(root: Path) -> None:
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    parts = train_test_split(np.arange(len(digits.target)), test_size=0.35, stratify=digits.target, random_state=0)
    for split, indices in zip(("train", "val"), parts, strict=True):
        for index in indices:
            path = root / split / str(digits.target[index]) / f"{index:04d}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((digits.images[index] * 255 / 16).round().astype(np.uint8)).save(path)


@click.command
@click.option("--out", type=Path, metavar="DIR", help="The folder to write. [default: reports/demo-<time>]")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where models run.")
def demo(out: Path | None, device: str) -> None:
    """Train tiny models on digits, then audit, fine-tune and compress them. Needs no network."""
    from ncmi_audit.cli import main
    from ncmi_audit.toolkit import claim, default_folder, open_workspace, say

    folder = out or default_folder("demo")
    with open_workspace(folder, named_by_user=bool(out)):  # refuses a folder that is not safe to write
        folder = out or claim(folder)
    write_digits(folder / "digits")

    with tempfile.TemporaryDirectory() as scratch:
        no_config = Path(scratch, "empty.toml")  # the user's own is for other models
        no_config.touch()

        def command(flags: str, *more: object) -> None:
            words = [*flags.split(), *map(str, more), "--data", str(folder / "digits" / "val"), "--device", device]
            say(f"$ ncmi-audit {shlex.join(words)}")
            try:
                main([*words, "--config", str(no_config)], standalone_mode=False)
            except SystemExit as end:
                if end.code != _GATE_FAILED:
                    raise
            click.echo()

        models = [folder / "models" / f"cnn-{epochs}-epochs.onnx" for epochs in _EPOCHS]
        for epochs, model in zip(_EPOCHS, models, strict=True):
            with redirect_stdout(io.StringIO()):
                flags = f"train --arch small-cnn --epochs {epochs} --loss ce --probes none"
                command(flags, "--output", model, "--out", Path(scratch, "report"))
        command(
            "finetune --lam 0.1 --beta 0.05 --epochs 4 --control --probes none", models[2], "--out", folder / "finetune"
        )
        command("compress --probes none", models[0], "--out", folder / "compress")
        command("run --probe-samples 200", *models, "--out", folder)
