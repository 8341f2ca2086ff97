"""The contract checks on every installed plugin that needs no sample file."""

import pytest

from ncmi_audit import registry
from ncmi_audit.testing import check_loss, check_probe, check_stage


@pytest.mark.parametrize("name", registry.installed("stages"))
def test_stage(name: str) -> None:
    check_stage(name)


@pytest.mark.parametrize("name", registry.installed("probes"))
def test_probe(name: str) -> None:
    check_probe(name)


@pytest.mark.parametrize("name", registry.installed("losses"))
def test_loss(name: str) -> None:
    check_loss(name)
