"""The one way into a job, for the command line and the Python API alike."""

from ncmi_audit.jobs.job import Request
from ncmi_audit.jobs.make import make
from ncmi_audit.jobs.monitor import monitor
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.jobs.run import run


def execute(request: Request) -> Outcome | None:
    """None on every rank but the leader."""
    if request.kind == "monitor":
        return monitor(request)
    return run(request) if request.kind == "run" and not request.settings.stages else make(request)
