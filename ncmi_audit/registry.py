"""Finding plugins through entry points. Built-ins come the same way as anyone else's."""

from collections import defaultdict
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ncmi_audit.errors import AuditError, brief, listing

KINDS = ("models", "datasets", "probes", "losses", "compressors")


@cache
def installed(kind: str) -> dict[str, list[EntryPoint]]:
    """The entry points of a kind by name, with none imported. Two under one name are a clash."""
    found = defaultdict(list)
    for point in entry_points(group=f"ncmi_audit.{kind}"):
        found[point.name].append(point)
    return dict(sorted(found.items()))


def package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def load(kind: str, name: str) -> Any:
    """The class registered under a name."""
    points = installed(kind).get(name)
    if not points:
        raise AuditError(f"None of the {kind} is named {name!r}.", f"Choose from: {listing(installed(kind), 30)}.")
    if len(points) > 1:
        owners = listing(map(package, points))
        raise AuditError(f"Several {kind} plugins are named {name!r}, from {owners}.", "Uninstall all but one.")
    try:
        return points[0].load()
    except Exception as error:
        raise AuditError(
            f"The {kind} plugin {name!r} from {package(points[0])} failed to import: {brief(error)}",
            "Repair or uninstall that package.",
        ) from error


def loader_for(kind: str, *request: Any) -> Any:
    """The model or dataset loader that accepts a source. A broken plugin matters only if no other does."""
    broken, willing = [], {}
    for name, points in installed(kind).items():
        try:
            loader = load(kind, name)()
        except AuditError as error:
            if len(points) > 1:
                raise
            broken.append(error.cause)
            continue
        if loader.accepts(*request):
            willing[name] = loader
    if len(willing) > 1:
        raise AuditError(f"Several {kind} plugins accept {request[0]}: {listing(willing)}.", "Uninstall all but one.")
    if not willing:
        expected = {
            "models": "an .onnx file, PyTorch weights, saved logits, a Hugging Face folder, or timm:NAME, "
            "torchvision:NAME or hf:NAME",
            "datasets": "a folder with one subfolder of images per class, a folder of images with --labels FILE, "
            "Parquet files or an .npz file",
        }
        raise AuditError(" ".join([f"No {kind} plugin can read {request[0]}.", *broken]), f"Give {expected[kind]}.")
    return willing.popitem()[1]
