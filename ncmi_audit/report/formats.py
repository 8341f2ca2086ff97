"""Figures as the page writes them."""

from ncmi_audit.record import Audit, Format, Interval, ModelRecord

MISSING = "–"


def _number(value: float) -> str:
    size = abs(value)
    if size and size < 1e-3:
        return f"{value:.1e}"
    return f"{value:,.0f}" if size >= 1000 else f"{value:.{4 if size < 1 else 3 if size < 10 else 2}f}"


def show(value: float | str | None, kind: Format = "number") -> str:
    if value is None or isinstance(value, str):
        return MISSING if value is None else value
    match kind:
        case "count":
            text = f"{value:,.0f}"
        case "percent":
            text = f"{value:.1%}" if value == 0 or abs(value) >= 0.001 else f"{value:.2%}"
        case "points":
            text = f"{round(100 * value, 2) + 0:+.2f}"
        case "size":
            text = f"{value / 1e6:,.2f} MB" if value >= 1e6 else f"{value / 1e3:,.1f} kB"
        case _:
            text = _number(value) if kind == "number" else f"{value:g}"
    return "−" + text[1:] if text.startswith("-") else text


def span(interval: Interval, kind: Format = "number") -> str:
    return f"{show(interval[0], kind)} to {show(interval[1], kind)}" if interval else ""


def coefficient(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}".replace("-", "−")


def short(count: int | None) -> str:
    """1.2 M for 1,234,567."""
    if count is None:
        return MISSING
    unit, letter = next(
        pair for pair in ((1e9, " G"), (1e6, " M"), (1e3, " k"), (1, "")) if count >= pair[0] or pair[0] == 1
    )
    return f"{count / unit:.3g}{letter}"


def status(model: ModelRecord, audit: Audit) -> str:
    if audit.failed(model):
        return "fail"
    if any(gate.model == model.name for gate in audit.gates):
        return "pass"
    return {"original": "baseline", "control": "control", "result": MISSING}[model.role]
