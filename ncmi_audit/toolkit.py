"""Helpers that a plugin may use. With `contracts`, `options`, `record`, `errors` and `limits`, this is the whole
public surface, and the built-in plugins are held to it."""

from ncmi_audit.data.arrays import archive_rows, array_reader, read_archive
from ncmi_audit.data.class_lists import names_in_order
from ncmi_audit.data.images import FORMATS, thumbnail
from ncmi_audit.data.names import class_key, spelled_like, usual_spellings
from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.data.splits import (
    SPLIT_NAMES,
    shards_by_split,
    split_name,
    subfolders,
    usable_splits,
    usual_split,
    visible,
)
from ncmi_audit.data.tables import PathIndex, clean_path, name_key, read_rows, read_text, whole_number
from ncmi_audit.data.user_code import import_function
from ncmi_audit.devices import choose_device, cores, fast_arithmetic, out_of_memory
from ncmi_audit.jobs.workspace import claim, default_folder, open_workspace
from ncmi_audit.measures.accumulator import NCMIAccumulator, measure
from ncmi_audit.measures.calibration import fit_temperature
from ncmi_audit.measures.divergence import divergence
from ncmi_audit.measures.statistics import standard_error
from ncmi_audit.progress import say, track
from ncmi_audit.subject import metadata
from ncmi_audit.subject.recipe import prepared
from ncmi_audit.training.cmic import Centroids, CMICLoss
from ncmi_audit.training.networks import has_grouped_convolutions

__all__ = [
    "FORMATS",
    "SPLIT_NAMES",
    "CMICLoss",
    "Centroids",
    "NCMIAccumulator",
    "PathIndex",
    "archive_rows",
    "array_reader",
    "choose_device",
    "claim",
    "class_key",
    "clean_path",
    "cores",
    "default_folder",
    "divergence",
    "fast_arithmetic",
    "fit_temperature",
    "has_grouped_convolutions",
    "import_function",
    "measure",
    "metadata",
    "name_key",
    "names_in_order",
    "open_workspace",
    "out_of_memory",
    "prepared",
    "read_archive",
    "read_rows",
    "read_text",
    "say",
    "shards_by_split",
    "spelled_like",
    "split_name",
    "standard_error",
    "subfolders",
    "thumbnail",
    "track",
    "unit_pixels",
    "usable_splits",
    "usual_spellings",
    "usual_split",
    "visible",
    "whole_number",
]
