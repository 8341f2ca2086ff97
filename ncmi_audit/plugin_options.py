"""Handing each chosen plugin its own options, and noticing a flag that none of them took."""

from collections.abc import Collection, Mapping
from typing import Any

from ncmi_audit import registry
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.options import Options, TrainOptions, flag, parse
from ncmi_audit.settings import Settings


class PluginOptions:
    def __init__(self, settings: Settings) -> None:
        self._values = settings.plugin_values()
        self._flags = {name: value for name, value in self._values.items() if settings.origin(name) == "flags"}
        self.used: dict[str, Any] = {}  # the values that some plugin took, as JSON

    def suggest(self, values: Mapping[str, Any]) -> None:
        """Values for options that the user has not stated."""
        self._values = {**values, **self._values}

    def parse(self, kind: type[Options], table: dict[str, Any] | None = None, use: bool = True) -> Options:
        """Flags win over the plugin's own `table`, and that over the rest of the config."""
        values = self._values | (table or {}) | self._flags
        options = parse(
            kind, {name: value for name, value in values.items() if name in kind.model_fields}, "the options"
        )
        shared = self._values.keys() - ((table or {}).keys() - self._flags.keys())
        if use:
            self.used |= options.model_dump(mode="json", include=shared)
        return options

    def of(self, kind: str, name: str, table: dict[str, Any] | None = None) -> Options | None:
        """None for a plugin that declares no options."""
        declared = registry.options(kind, name)
        return self.parse(declared, table) if declared else None

    def build(self, kind: str, name: str) -> Any:
        return registry.build(kind, name, self.of(kind, name))

    def check_all_used(self, still_to_choose: Collection[str] = ()) -> None:
        """A config serves every command, and the training flags every stage, so those may go unused."""
        for name in sorted(self._flags.keys() - self.used.keys() - TrainOptions.model_fields.keys()):
            owners = [key for key, options in registry.all_options().items() if name in options.model_fields]
            if not any(kind in still_to_choose for kind, _ in owners):
                plugins = listing(plugin for _, plugin in owners)
                raise AuditError(
                    f"{flag(name)} is an option of {plugins}, which this job does not use.",
                    "Leave it out, or choose that plugin.",
                )
