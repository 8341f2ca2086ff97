"""summary.md: the verdict and the figures behind it, fit for a pull request."""

import re

from ncmi_audit.record import Audit, ModelRecord
from ncmi_audit.report.formats import show, span, status

_FINDINGS = 5
_MARKS = {"good": "✅", "neutral": "📋", "bad": "❌"}


def _text(text: str) -> str:
    """Names come from users' files. They must not become markup, links, mentions or references to issues."""
    text = re.sub(r"[\\`*_\[\]<>|~$&!]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"(@|#|:(?=\S)|www\.)", "\\1\u200b", text)


def _row(model: ModelRecord, audit: Audit) -> list[str]:
    scores = model.splits[audit.sign_off]
    paired = model.comparison
    change = f"{show(paired.change, 'points')} ({span(paired.change_interval, 'points')})" if paired else ""
    figures = [show(scores.ncmi), show(scores.calibration_error, "percent"), show(model.size_bytes, "size")]
    return [
        _text(model.name),
        status(model, audit),
        show(1 - scores.error, "percent"),
        change,
        *figures,
        show(model.latency_ms),
    ]


def markdown(audit: Audit) -> str:
    assert audit.verdict
    data = audit.data[audit.sign_off]
    headings = ["Model", "Gates", "Top-1", "Change, points", "NCMI", "Calibration error", "Size", "Latency, ms"]
    table = [headings, ["---", "---", *["---:"] * 6], *(_row(model, audit) for model in audit.ranked())]
    failed = [
        f"- **{_text(gate.model)}**: {_text(gate.text)} {_text(gate.advice)}" for gate in audit.gates if not gate.passed
    ]
    pressing = [(name, finding) for name, finding in audit.attention() if finding.level != "note"]
    findings = [
        f"- **{_text(f.title)}**{f' ({_text(name)})' if name else ''}. {_text(f.detail)}" for name, f in pressing
    ]
    more = [f"- And {len(findings) - _FINDINGS} more in the report."] * (len(findings) > _FINDINGS)
    blocks = [
        "<!-- ncmi-audit -->",
        f"### {_MARKS[audit.verdict.tone]} {_text(audit.verdict.headline)}",
        "\n".join(f"- {_text(line)}" for line in audit.verdict.detail),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        f"The table is of {data.samples:,} labelled images of {_text(audit.sign_off)}. Ranges are 95 % intervals.",
        *(["#### Failed gates", "\n".join(failed)] if failed else []),
        *(["#### What needs attention", "\n".join(findings[:_FINDINGS] + more)] if findings else []),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
