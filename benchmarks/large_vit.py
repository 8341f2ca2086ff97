"""How long `compress` takes on ViT-B, sign-off included, with 60 photos to calibrate on and 420 to score."""

import time

from common import audit, photo_splits, table

if __name__ == "__main__":
    began = time.perf_counter()
    record = audit("large-vit", "compress", "hf:google/vit-base-patch16-224", data=photo_splits(0), probes="none")
    minutes = (time.perf_counter() - began) / 60
    before, after = record["models"]
    gains = (f"{before[cost] / after[cost]:.2f}" for cost in ("size_bytes", "latency_ms"))
    row = [f"{100 * after['comparison']['change']:+.2f}", *gains, f"{minutes:.1f}"]
    table("ViT-B in int8", ["Top-1 change", "Times smaller", "Times faster", "Minutes"], [row])
