"""Preprocessing that other libraries state, held to those libraries' own output."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file

from ncmi_audit.options import ModelOptions
from ncmi_audit.toolkit import prepared
from ncmi_plugins.models import transforms
from ncmi_plugins.models.huggingface import HuggingFaceLoader
from tests.support.commands import job, refusal, run
from tests.support.world import NAMES, STATED, Wrapped, export, trained, write_folder

transformers = pytest.importorskip("transformers")
# The product checks itself on a wide photo, so these are a tall one and one that already has a usual size.
PHOTOS = [transforms.sample_photo().rotate(90, expand=True).crop((0, 0, 333, 502))]
PHOTOS.append(PHOTOS[0].resize((224, 224)))


def gap(preparation, transform):
    pairs = [(prepared(preparation, photo), np.asarray(transform(photo))) for photo in PHOTOS]
    return max(np.abs(ours - theirs).mean() / theirs.std() for ours, theirs in pairs)


def test_every_distinct_timm_config_gives_timms_pixels():
    keys = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
    configs = [timm.get_pretrained_cfg(name).to_dict() for name in timm.list_pretrained()]
    configs = {str([config.get(key) for key in keys]): config for config in configs}.values()
    assert {config["crop_mode"] for config in configs} == {"center", "squash", "border"} and len(configs) > 100
    for config in configs:
        preparation = transforms._checked(lambda config=config: transforms._timm_values(config), None, "", [])
        if config["input_size"][0] in (1, 3):
            assert gap(preparation, transforms.timm_transform(config)) < 1e-5, config
        else:
            assert not preparation.given()


def classification_processors():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as PROCESSORS
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as MODELS

    kinds = [PROCESSORS[model] for model in MODELS if model in PROCESSORS and model != "timm_wrapper"]
    return sorted({name for kind in kinds for name in (kind.values() if isinstance(kind, dict) else kind) if name})


def own_output(processor):
    return lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0]


def test_every_classification_processor_matches_or_states_nothing():
    understood = set()
    for name in classification_processors():
        processor, findings = getattr(transformers, name)(), []
        preparation = transforms.from_processor(processor, name, findings)
        assert bool(preparation.given()) != bool(findings)
        if preparation.given():
            understood.add(name.partition("ImageProcessor")[0])
            assert gap(preparation, own_output(processor)) < 0.01, name
    assert understood == transforms._PLAIN


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
        ("EfficientNet", {"size": {"height": 96, "width": 96}, "image_std": [0.47, 0.46, 0.48], "resample": 3}),
        ("MobileViT", {"size": {"shortest_edge": 288}, "resample": 2}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("PoolFormer", {"size": {"height": 200, "width": 200}, "crop_pct": 0.8}),
        ("Levit", {"size": {"shortest_edge": 160}, "crop_size": {"height": 160, "width": 160}}),
        ("DeiT", {"do_center_crop": False, "do_rescale": False}),
        ("ViT", {"size": {"height": 64, "width": 96}, "do_normalize": False}),
    ],
)
def test_saved_processors_with_settings_of_their_own(monkeypatch, kind, settings, installed):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    config = json.loads(processor.to_json_string())
    if not installed:
        monkeypatch.setitem(sys.modules, "transformers", None)
    preparation = transforms.from_processor_config(config, kind, [])
    monkeypatch.undo()
    assert gap(preparation, own_output(processor)) < 0.01


def test_a_misread_config_is_caught_and_an_unknown_one_states_nothing(world, monkeypatch):
    config = {"image_processor_type": "PuzzleImageProcessor", "size": 8, "image_mean": [9] * 3, "image_std": [9] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    report = run(export(trained(), "model.onnx"), data=world.val)
    assert "PuzzleImageProcessor" in report.findings and report.scores["error"] <= world.truth["error"] + 0.02
    monkeypatch.setattr(transforms, "_FILTERS", {2: "nearest"})
    assert not transforms.from_processor(transformers.ViTImageProcessor(), "", []).given()


def small_resnet(**config):
    torch.manual_seed(0)
    config = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "id2label": dict(enumerate(NAMES))} | config
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**config)).eval()


def load(folder):
    return HuggingFaceLoader().load(folder, ModelOptions(), torch.device("cpu"))


def test_a_half_precision_checkpoint_runs_in_float32_and_fetches_no_kernel():
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    transformers.ViTForImageClassification(config).bfloat16().save_pretrained("hf")
    saved = json.loads(Path("hf/config.json").read_text())
    Path("hf/config.json").write_text(json.dumps(saved | {"attn_implementation": "nobody/no-such-kernel"}))
    model = load("hf")
    assert model(torch.zeros(1, 3, 16, 16)).dtype == torch.float32
    assert model.module.network.config._attn_implementation == "eager"


def test_a_timm_model_in_a_transformers_wrapper_states_timms_preprocessing():
    config = timm.get_pretrained_cfg("test_resnet").to_dict()
    wrapper = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=config, num_labels=6)
    transformers.TimmWrapperForImageClassification(wrapper).save_pretrained("hf")
    assert gap(load("hf").facts.stated["timm config"], transforms.timm_transform(config)) < 1e-5
    assert (
        gap(transforms.from_processor_config({"data_config": config}, "", []), transforms.timm_transform(config)) < 1e-5
    )


def test_a_broken_transformers_is_not_called_missing(world, monkeypatch):
    small_resnet().save_pretrained("hf")
    Path("site/transformers").mkdir(parents=True)
    Path("site/transformers/__init__.py").write_text("import no_such_tokenizers")
    monkeypatch.syspath_prepend("site")
    monkeypatch.delitem(sys.modules, "transformers")
    assert "fails to import: No module named 'no_such_tokenizers'" in refusal("run", "hf", data=world.val)


def test_timms_model_args_are_followed_and_a_fine_tune_reloads(world):
    arguments = {"img_size": 8, "patch_size": 4, "depth": 1, "global_pool": "avg"}
    network = timm.create_model("test_vit", num_classes=6, **arguments).eval()
    Path("repo").mkdir()
    save_file(network.state_dict(), "repo/model.safetensors")
    stated = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1.0}
    config = {"architecture": "test_vit", "model_args": arguments | {"checkpoint_path": "x"}, "pretrained_cfg": stated}
    Path("repo/config.json").write_text(json.dumps(config))
    report = job("finetune", "repo/model.safetensors", data=world.root, new_head=True, epochs=1, lr=1e-4, status=None)
    run(report.json["output"], data=world.val).matches(report.scores)


@pytest.mark.parametrize(
    ("metadata", "before"),
    [
        (("Bgr8", "NominalRange_0_255"), lambda x: x.flip(1) / 127.5 - 1),
        (("RGB8", "Normalized_1_1"), None),
        (("Rgb8", "NominalRange_16_235"), lambda x: (x - 16) / 109.5 - 1),
    ],
)
def test_onnxs_image_metadata_is_read(world, metadata, before):
    keys = dict(zip(("Image.BitmapPixelFormat", "Image.NominalPixelRange"), metadata, strict=True))
    report = run(export(Wrapped(before), "model.onnx", metadata=keys), data=world.val)
    report.matches(world.truth)
    assert report.model["preprocessing"]["origins"]["color"] == "ONNX metadata"


@pytest.mark.parametrize(("imgsz", "free"), [("[8, 8]", True), ("8", True), ("[224, 224]", False)])
def test_ultralytics_size_is_read_unless_the_graph_has_its_own(world, imgsz, free):
    write_folder(Path("val"), world.images.repeat(2, 1).repeat(2, 2), world.labels)
    axes = {"images": {0: "n", 2: "h", 3: "w"}} if free else True
    metadata = {"task": "classify", "imgsz": imgsz, "names": str(dict(enumerate(NAMES)))}
    report = run(export(Wrapped(lambda x: 2 * x - 1), "model.onnx", free=axes, metadata=metadata), data="val")
    assert report.model["preprocessing"]["settings"]["size"] == [8, 8] and "worked out" not in report.findings
    assert report.scores["error"] < world.truth["error"] + 0.04


def test_a_recipe_that_was_worked_out_stays_marked_in_a_written_model(world):
    for flags, marked in (({}, True), (STATED, False)):
        written = job("compress", world.model, data=world.root, method="fp16", **flags).json["output"]
        assert ("worked out" in run(written, data=world.val).findings) == marked
        assert "worked out" not in run(written, data=world.val, **STATED).findings


def test_written_graphs_hold_no_trace_of_the_authors_paths(world):
    model = onnx.load(world.model)
    model.graph.node[0].doc_string = "/home/author/net.py(12): forward"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/author/net.py")
    onnx.save(model, "model.onnx")
    for command, flags in (("calibrate", {}), ("compress", {"method": "fp16"})):
        assert b"author" not in Path(job(command, "model.onnx", data=world.val, **flags).json["output"]).read_bytes()
