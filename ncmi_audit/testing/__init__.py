"""What each kind of plugin must pass. Each check raises `AssertionError` at the first breach, and needs no pytest.

`pytest --pyargs ncmi_audit.testing -k NAME` runs them on an installed stage, probe or loss.
"""

from ncmi_audit.testing.checks import check_dataset_loader, check_loss, check_model_loader, check_probe, check_stage

__all__ = ["check_dataset_loader", "check_loss", "check_model_loader", "check_probe", "check_stage"]
