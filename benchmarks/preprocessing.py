"""What it costs to find a bare ResNet-18 export's preprocessing on the photos, and how well it is found."""

import shlex
import shutil
import statistics

from common import WORK, audit, command, exported, process_seconds, scores, shared, table

SEEDS = 5


def main():
    (folder := WORK / "preprocessing").mkdir(parents=True, exist_ok=True)
    model = shutil.copy(exported("resnet18.tv_in1k"), folder / "bare.onnx")  # away from its config.json
    flags = {"data": shared("data/photos"), "probes": "none"}
    found = [audit(f"preprocessing/found-{seed}", "run", model, seed=seed, **flags) for seed in range(SEEDS)]
    pinned = shlex.split(found[0]["models"][0]["preprocessing"]["flags"])

    def timed(seed, *words):
        return process_seconds(command("run", model, *words, seed=seed, out=folder / "timed", **flags))

    bare, stated = map(statistics.median, zip(*((timed(s), timed(s, *pinned)) for s in range(3)), strict=True))
    table("Seconds", ["Worked out", "Stated", "Ratio"], [[f"{bare:.1f}", f"{stated:.1f}", f"{bare / stated:.2f}"]])
    body = [
        [seed, record["models"][0]["preprocessing"]["description"], f"{scores(record)['cross_entropy']:.3f}"]
        for seed, record in enumerate(found)
    ]
    table("What was found", ["Seed", "Recipe", "Cross-entropy"], body)


if __name__ == "__main__":
    main()
