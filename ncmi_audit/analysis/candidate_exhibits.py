"""A stage's candidates, as the report shows them."""

from dataclasses import dataclass

from ncmi_audit.analysis.candidates import Evaluated
from ncmi_audit.contracts import Budget
from ncmi_audit.record import Chart, Exhibits, Format, Series, Table


@dataclass
class Choice:
    given: Evaluated
    rows: list[Evaluated]
    chosen: Evaluated
    front: list[Evaluated]
    images: str  # what they were judged on, in words
    limit: float | None  # the drop that they were held to, if any
    budget: Budget

    def status(self, row: Evaluated) -> str:
        if row is self.chosen:
            return "chosen"
        if row is self.given or self.limit is None:
            return ""
        found = row.degradation
        in_doubt = found.likely_drop <= self.limit < found.likely_drop + found.margin
        if not (found.passes or in_doubt):
            return "too lossy"
        if row.size > self.budget.size:
            return "too large"
        if row.latency > self.budget.latency:
            return "too slow"
        return "passes" if found.passes else "not sure to pass"


def _chart(choice: Choice, cost: str, label: str, kind: Format) -> Chart:
    groups = {
        "others": [row for row in choice.rows if row not in choice.front],
        "on the front": [row for row in choice.front if row is not choice.chosen],
        "chosen": [choice.chosen],
        "as given": [choice.given],
    }
    floor = -(choice.limit or 0)
    # One hopeless candidate must not flatten the rest.
    bottom = min(5 * floor, -2 * choice.chosen.degradation.likely_drop, -0.01)
    series = [
        Series(
            name=name,
            x=[getattr(row, cost) for row in rows],
            y=[max(bottom, -row.degradation.likely_drop) for row in rows],
            labels=[row.name for row in rows],
            sizes=[1 if row is choice.chosen else 0.2 for row in rows],
            line=False,
            named=False,
        )
        for name, rows in groups.items()
        if rows
    ]
    costs = [x for each in series for x in each.x if x is not None]
    changes = [y for each in series for y in each.y if y is not None]
    series.append(Series(name="limits", x=[min(costs), max(costs)], y=[floor, floor], guide=True))
    if (most := getattr(choice.budget, cost)) <= 2 * max(costs):
        series.append(Series(x=[most, most], y=[min(*changes, floor), max(changes)], guide=True))
    return Chart(
        title=f"Accuracy and {cost}",
        note=f"Any that loses more than {-100 * bottom:.2g} points is drawn there." * (bottom in changes),
        x_label=label,
        y_label="likely change in top-1, points",
        x_format=kind,
        y_format="points",
        log_x=max(costs) > 10 * min(costs),
        series=series,
    )


def _table(choice: Choice) -> Table:
    rows = [choice.given, *choice.rows]
    shares = {row: row.candidate.shares if row.candidate else {} for row in rows}
    columns: dict[str, tuple[Format, list]] = {
        "Candidate": ("text", [row.name for row in rows]),
        "Status": ("text", [choice.status(row) for row in rows]),
        "Size": ("size", [row.size for row in rows]),
        "Latency, ms": ("number", [row.latency for row in rows]),
        **{name: ("percent", [shares[row].get(name) for row in rows]) for own in shares.values() for name in own},
        "Error": ("percent", [row.degradation.error for row in rows]),
        "Likely change, points": ("points", [0.0 - row.degradation.likely_drop for row in rows]),
        "NCMI": ("number", [row.degradation.ncmi for row in rows]),
        "KL": ("number", [row.degradation.kl for row in rows]),
        "Predictions changed": ("percent", [row.degradation.changed for row in rows]),
    }
    note = f"On {choice.images}, none of them in the sign-off split; latency is for one image."
    if choice.limit is not None and len(choice.rows) > 1:
        note += " A candidate passes if it loses no class, and its likely drop, with a margin for noise, is within"
        note += (
            f" {100 * choice.limit:g} point(s). It is on the front if none is as good in size, latency and accuracy."
        )
    if any(row.file for row in rows):
        columns["Front's file"] = ("text", [row.file for row in rows])
        note += " The front's files lie beside this report; only the chosen one was signed off."
    return Table(
        title="Candidates",
        note=note,
        columns={name: kind for name, (kind, _) in columns.items()},
        rows=[list(cells) for cells in zip(*(values for _, values in columns.values()), strict=True)],
    )


def exhibits(choice: Choice) -> Exhibits:
    charts = []
    if choice.limit is not None and len(choice.rows) > 2:
        charts = [_chart(choice, "size", "size", "size"), _chart(choice, "latency", "latency, ms", "number")]
    return Exhibits(charts=charts, tables=[_table(choice)])
