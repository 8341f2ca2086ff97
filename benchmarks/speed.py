"""Whole processes on the CIFAR-100 test folder: against a plain loop, and with probes against without."""

import statistics
import subprocess
import sys
from pathlib import Path

from common import CIFAR100, WORK, command, rows, seconds, shared, table, write_folder


def main():
    model, data = (
        shared("models/cifar100_resnet20.onnx"),
        write_folder(WORK / "data/cifar100/test", *rows("cifar100", "test")),
    )
    plain = [sys.executable, Path(__file__).with_name("plain_loop.py"), model, data, *CIFAR100.values()]
    flags = {"data": data, "device": "cpu", "out": WORK / "speed", **CIFAR100}

    def timed(line):
        return seconds(lambda: subprocess.run(line, check=True, capture_output=True))

    lines = [*([*plain, str(workers)] for workers in range(3)), command("run", model, probes="none", **flags)]
    *loops, ours = map(statistics.median, zip(*(list(map(timed, lines)) for _ in range(3)), strict=True))
    loop, best = min(loops), loops.index(min(loops))
    full = timed(command("run", model, **flags))
    body = [
        [f"plain loop, at its best of {best} workers", f"{loop:.1f}", ""],
        ["run --probes none", f"{ours:.1f}", f"{loop / ours:.2f} times as fast"],
        [
            "run",
            f"{full:.1f}",
            f"{full / ours:.1f} times as long; a {(WORK / 'speed/report.html').stat().st_size / 1e6:.1f} MB report",
        ],
    ]
    table("Whole processes", ["Command", "Seconds", "Against the row above"], body)


if __name__ == "__main__":
    main()
