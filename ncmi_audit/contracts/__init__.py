"""What a plugin must provide, and what it is given. There are five kinds, each an entry-point group."""

from ncmi_audit.contracts.datasets import DatasetLoader, RawImage, Split, UnlabelledLoader
from ncmi_audit.contracts.losses import Loss, LossContext
from ncmi_audit.contracts.models import Model, ModelFacts, ModelLoader, ObjectLoader, SavedOutputs, Trainable
from ncmi_audit.contracts.probes import USUAL_NEEDS, Need, Probe, ProbeContext, ProbeResult, ShiftProbe
from ncmi_audit.contracts.stages import (
    Batch,
    BatchTransform,
    Budget,
    Candidate,
    Degradation,
    Sample,
    Stage,
    StageContext,
    TrainConfig,
)
from ncmi_audit.contracts.subjects import Scored, Subject
from ncmi_audit.errors import AuditError, Diverged, Unsupported
from ncmi_audit.options import ModelOptions, Preparation, TrainOptions
from ncmi_audit.settings import Settings

__all__ = [
    "USUAL_NEEDS",
    "AuditError",
    "Batch",
    "BatchTransform",
    "Budget",
    "Candidate",
    "DatasetLoader",
    "Degradation",
    "Diverged",
    "Loss",
    "LossContext",
    "Model",
    "ModelFacts",
    "ModelLoader",
    "ModelOptions",
    "Need",
    "ObjectLoader",
    "Preparation",
    "Probe",
    "ProbeContext",
    "ProbeResult",
    "RawImage",
    "Sample",
    "SavedOutputs",
    "Scored",
    "Settings",
    "ShiftProbe",
    "Split",
    "Stage",
    "StageContext",
    "Subject",
    "TrainConfig",
    "TrainOptions",
    "Trainable",
    "UnlabelledLoader",
    "Unsupported",
]
