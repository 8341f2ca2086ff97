"""Copies between splits, and look-alikes that are none."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.copies import CHANGES, called_copies, saved


def scenes(count, side=96):
    """Detail at every scale, as in a photo."""
    random = np.random.default_rng(0)
    for _ in range(count):
        layers = (Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (3, 8, 24))
        parts = [np.asarray(layer.resize((side, side), Image.Resampling.BICUBIC)) for layer in layers]
        yield Image.fromarray(np.average(parts, 0, [4, 2, 1]).astype(np.uint8))


@pytest.mark.parametrize("change", CHANGES)
def test_resaved_copies_are_found_among_other_images(change, monkeypatch):
    monkeypatch.setattr("ncmi_audit.data.copies._QUERIES", 25)
    images = list(scenes(120))
    found = called_copies(list(map(saved, images[:80])), list(map(CHANGES[change], images[40:])), 64)
    assert found[:40].mean() >= 0.95 and not found[40:].any()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("jitter", [0, 1, (6, 0)])
def test_shots_of_one_part_are_not_copies(jitter, kind):
    random, (part,), shots = np.random.default_rng(0), scenes(1), []
    for across, down in random.normal(0, jitter, (400, 2)):
        moved = part.transform(part.size, Image.Transform.AFFINE, (1, 0, across, 0, 1, down), Image.Resampling.BICUBIC)
        noisy = np.asarray(moved) + random.normal(0, 2, (96, 96, 3))
        shots.append(saved(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), kind))
    assert called_copies(shots[:100], shots[100:], 64).sum() <= 1
    assert called_copies(shots[:100], shots[90:110], 64)[:10].all()


def test_a_small_defect_or_another_colour_makes_another_image():
    images = list(scenes(20))
    flawed = [image.copy() for image in images]
    for image in flawed:
        image.paste((255, 255, 255), (40, 40, 44, 44))
    swapped = [Image.merge("RGB", image.split()[::-1]) for image in images]
    assert not called_copies(list(map(saved, images)), list(map(CHANGES["WebP"], flawed + swapped)), 64).any()


def test_every_twin_of_an_audited_image_is_counted_and_a_broken_file_is_passed_over():
    files = list(map(saved, scenes(10)))
    copy = CHANGES["JPEG"](Image.open(io.BytesIO(files[0])))
    assert called_copies([files[0], *files], [b"broken", copy], 64, audited=True).tolist() == [True] * 2 + [False] * 9
