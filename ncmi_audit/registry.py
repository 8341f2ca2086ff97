"""Finding plugins through entry points. Built-ins come the same way as anyone else's."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic.fields import FieldInfo

from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.options import Options
from ncmi_audit.settings import Settings

KINDS = ("models", "datasets", "probes", "losses", "stages")


_entry_points = cache(entry_points)


@cache
def installed(kind: str) -> dict[str, list[EntryPoint]]:
    """The entry points of a kind by name, with none imported. Two under one name are a clash."""
    found = defaultdict(list)
    for point in _entry_points().select(group=f"ncmi_audit.{kind}"):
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


def options(kind: str, name: str) -> type[Options] | None:
    """The options that a plugin declares. They have an entry point of their own, so that no torch is imported."""
    if kind == "commands":
        return getattr(load(kind, name), "options", None)
    if (key := f"{kind}.{name}") not in installed("options"):
        return None
    declared = load("options", key)
    if not (isinstance(declared, type) and issubclass(declared, Options)):
        raise AuditError(f"The options of {key} are not a subclass of ncmi_audit.options.Options.", "Mend that plugin.")
    if taken := declared.model_fields.keys() & {*Settings.model_fields, "name", "model", "config", "help"}:
        raise AuditError(f"{key} declares {listing(taken)}, which ncmi-audit has already.", "Rename it in that plugin.")
    return declared


@cache
def all_options() -> dict[tuple[str, str], type[Options]]:
    """By kind and name. Broken ones are left out: they matter only to a job that chooses that plugin."""
    found = {}
    for kind in ("commands", *KINDS):
        for name in installed(kind):
            with suppress(AuditError):
                if declared := options(kind, name):
                    found[kind, name] = declared
    return found


def plugin_fields() -> dict[str, FieldInfo]:
    """Every option that an installed plugin declares."""
    return {name: field for declared in all_options().values() for name, field in declared.model_fields.items()}


def forget() -> None:
    """Look again for plugins, after one was installed in a running process."""
    for cached in (_entry_points, installed, all_options):
        cached.cache_clear()


def build(kind: str, name: str, own: Options | None) -> Any:
    plugin = load(kind, name)
    return plugin() if own is None else plugin(own)


def about(plugin: Any) -> str:
    return (plugin.__doc__ or "").strip().partition("\n")[0]


def loader_for(kind: str, what: object, accepts: Callable[[Any], bool]) -> str:
    """The name of the model or dataset loader that `accepts`. A broken plugin matters only if no other does."""
    broken = []
    loaders = {}
    for name, points in installed(kind).items():
        try:
            declared = options(kind, name)
            loaders[name] = build(kind, name, declared() if declared else None)
        except AuditError as error:
            if len(points) > 1:
                raise
            broken.append(error.cause)
    willing = [name for name, loader in loaders.items() if accepts(loader)]
    if len(willing) > 1:
        raise AuditError(f"Several {kind} plugins accept {what}: {listing(willing)}.", "Uninstall all but one.")
    if not willing:
        readable = " ".join(map(about, loaders.values()))
        raise AuditError(" ".join([f"No {kind} plugin can read {what}.", *broken]), f"Give one of these: {readable}")
    return willing[0]
