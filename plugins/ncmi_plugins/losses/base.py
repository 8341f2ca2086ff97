"""What the built-in losses share."""

from typing import Any, ClassVar

from torch import nn

from ncmi_audit.contracts import LossContext
from ncmi_audit.errors import AuditError, listing


class BuiltInLoss(nn.Module):
    defaults: ClassVar[dict[str, float]] = {}
    replayable = True

    def __init__(self, context: LossContext) -> None:
        super().__init__()
        asked = context.settings.loss_options
        if unknown := asked.keys() - self.defaults.keys():
            raise AuditError(
                f"The loss {context.settings.loss} has no option {listing(unknown)}.",
                f"Its options are: {listing(self.defaults) or 'none'}.",
            )
        self.constants = self.defaults | asked

    def finish(self) -> None:
        pass

    def report(self) -> dict[str, Any]:
        return dict(self.constants)
