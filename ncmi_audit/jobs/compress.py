"""`compress`: apply the compressors in turn, and sign the result off against the original."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from ncmi_audit import registry
from ncmi_audit.contracts import CompressionContext, Split
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.errors import AuditError, Unsupported
from ncmi_audit.jobs.job import Job, model_name, start
from ncmi_audit.jobs.learn import teacher_for, train_network
from ncmi_audit.jobs.sign_off import Outcome, sign_off
from ncmi_audit.jobs.written import reload, staged_path
from ncmi_audit.settings import Settings
from ncmi_audit.subject import metadata
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training.loop import Course
from ncmi_audit.training.plan import images_needed

DEFAULT_MAX_DROP = 1.0


def _recovery(
    job: Job, original: Subject, train: Split, calibration: Pixels
) -> Callable[[nn.Module, nn.Linear | None, bool], None]:
    @cache
    def pixels() -> Pixels:
        found = job.images.unseen(train, original.recipe.geometry, images_needed(job.settings, "damaged"))
        # The search judges what recovery returns, so where there are images to spare, recovery does not see its own.
        searched = set(calibration.split.ids) if len(found.split) > 4 * len(calibration.split) else set()
        return found.take(torch.tensor([name not in searched for name in found.split.ids]).nonzero()[:, 0].numpy())

    def recover(network: nn.Module, head: nn.Linear | None, damaged: bool) -> None:
        teacher = teacher_for(job, original, pixels(), trained=True)
        name = "recovery after pruning" if damaged else "quantisation-aware training"
        course = Course(
            name, original, pixels(), job.settings, "damaged" if damaged else "trained", teacher, job.device, job.ranks
        )
        train_network(job, network, head, course)

    return recover


def _float_graph(path: Path, original: Subject, result: Subject) -> Subject | None:
    """What the result's size and speed are fairly held against, if the original as given is not that."""
    before, after = original.model.facts, result.model.facts
    if (before.runtime, before.device) == (after.runtime, after.device):
        return None
    model = registry.loader_for("models", str(path)).load(str(path), result.entry, after.device)
    return replace(result, model=model)


def compress(settings: Settings, command: str) -> Outcome | None:
    entry = settings.entries()[0]
    max_drop = DEFAULT_MAX_DROP if settings.max_drop is None else settings.max_drop
    settings = settings.model_copy(update={"max_drop": max_drop})
    compressors = [registry.load("compressors", name)() for name in settings.method]
    if not compressors:
        raise AuditError("No method was given.", "Pass --method int8, fp16 or prune.")
    for name, compressor in zip(settings.method[:-1], compressors, strict=False):
        if getattr(compressor, "final", False):
            raise AuditError(f"Nothing can follow {name}, whose result is not in float32.", "Put it last in --method.")
    registry.load("losses", settings.loss)
    label = "-".join([model_name(entry), *settings.method])
    with start("compress", command, settings, label, 2) as job:
        if job.ranks.count > 1:
            raise AuditError(
                "compress times its candidates, which several processes would spoil.", "Run it without torchrun."
            )
        images = job.images
        images.find_training()
        source, images.keep = images.train or images.set_aside(settings.calibration_samples), True
        images.fix()
        original = job.load(entry)
        path = staged_path(job, label, (".onnx",))
        pixels = images.unseen(source, original.recipe.geometry, settings.calibration_samples)
        calibration = pixels.batch(range(len(pixels.split)))
        can_recover = images.train is not None and settings.recover == "auto"
        try:
            graph = original.model.to_onnx(original.example)
            exported = job.workspace.scratch / "float.onnx"
            exported.write_bytes(graph.SerializeToString())
            for compressor in compressors:
                context = CompressionContext(
                    graph=graph,
                    inputs=original.normalise(calibration),
                    labels=torch.from_numpy(original.labels(pixels.split)),
                    reference=original(calibration).cpu(),
                    to_logits=original.to_logits,
                    options=entry
                    if original.model.facts.format == "ONNX"
                    else entry.model_copy(update={"output_name": None}),
                    settings=settings,
                    max_drop=max_drop / 100,
                    max_class_drop=settings.class_drop_limit / 100,
                    recover=_recovery(job, original, source, pixels) if can_recover else None,
                )
                result = compressor.compress(context)
                graph = result.graph
                job.compression.append(result.record)
                job.findings += result.findings
                job.advice = result.advice | job.advice
        except Unsupported as reason:
            raise AuditError(
                f"{entry.source} cannot be compressed that way: {reason.cause.rstrip('.')}.",
                reason.remedy or "Try another --method.",
            ) from None
        metadata.stamp(graph, original.preparation())
        path.write_bytes(graph.SerializeToString())
        small = reload(job, path, original, original)
        return sign_off(job, [original, small], _float_graph(exported, original, small))
