"""Every way of decoding a split gives the same batches."""

import io
import multiprocessing

import numpy as np
import pytest
import torch
from PIL import Image

from ncmi_audit import devices
from ncmi_audit.contracts import Split
from ncmi_audit.data import pixels as module
from ncmi_audit.data.crops import RandomCrops
from ncmi_audit.data.decoders import can_fork
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import LenientPixels, Pixels, UnreadableImage, batched
from ncmi_audit.data.resident import resident
from ncmi_audit.distributed import Ranks

GEOMETRY = Geometry((12, 10), resize="crop", crop=0.9)
PARTS = batched(np.random.default_rng(0).permutation(90), 40)


def photo(seed):
    values = np.random.default_rng(seed).integers(256, size=(30 + seed % 7, 40, 3), dtype=np.uint8)
    Image.fromarray(values).convert("L" if seed % 5 else "RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def split_of(changed):
    files = dict(enumerate(map(photo, range(90)))) | changed
    return Split.unlabelled("photos", [f"{index}.jpg" for index in files], files.__getitem__)


@pytest.fixture
def in_processes(monkeypatch):
    if not can_fork():
        pytest.skip("this system decodes in threads")
    monkeypatch.setattr(module, "decoding_cores", lambda: 4)
    monkeypatch.setattr(module, "_WORTH_FORKING", 1)


@pytest.mark.parametrize("crops", [False, True])
def test_processes_give_the_batches_that_one_thread_does(in_processes, device, crops):
    plain = Pixels(split_of({7: np.full((20, 20, 3), 0.3, np.float32)}), GEOMETRY)
    pixels = RandomCrops(plain, seed=1) if crops else plain
    parts = [part + 90 * step * crops for step, part in enumerate(PARTS)]
    for part, batch in zip(parts, pixels.decoded(parts, pinned=device == "cuda"), strict=True):
        assert len(multiprocessing.active_children()) >= 4
        assert torch.equal(batch, pixels.batch(part)) and batch.is_pinned() == (device == "cuda")
    for child in multiprocessing.active_children():
        child.join(10)
    assert not multiprocessing.active_children()


def test_a_broken_file_is_named_from_another_process(in_processes):
    split = split_of({33: photo(0)[:200]})
    with pytest.raises(UnreadableImage, match=r"33\.jpg"):
        list(Pixels(split, GEOMETRY).decoded(PARTS))
    assert not next(LenientPixels(split, GEOMETRY).decoded([[32, 33]]))[1].any()


def test_a_killed_decoder_loses_no_image(in_processes):
    pixels = Pixels(split_of({}), GEOMETRY)
    for part, batch in zip(PARTS * 4, pixels.decoded(PARTS * 4), strict=True):
        for child in multiprocessing.active_children():
            child.kill()
        assert torch.equal(batch, pixels.batch(part))


def test_a_split_goes_to_the_device_only_if_it_fits(device):
    pixels = Pixels(split_of({80: np.full((20, 20, 3), 0.3, np.float32)}), GEOMETRY)
    assert resident(pixels, torch.device(device), 90 * 360 - 1, Ranks()) is None
    table = resident(pixels, torch.device(device), 10**6, Ranks())
    assert table.device.type == device and torch.equal(table.cpu(), pixels.batch(range(90)))


def test_a_rank_decodes_on_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert devices.decoding_cores() == 6
