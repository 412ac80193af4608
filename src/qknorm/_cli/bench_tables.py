"""A benchmark's report as tables."""

from collections.abc import Callable, Mapping

from .._tools.bench.report import Report, Row, fastest_peer, memory_spared, over_baseline
from .terminal import duration, say, show_table

_FIGURES: Mapping[str, Callable[[float], str]] = {
    "saved_bytes": lambda n: f"{n / 1e6:.0f} MB",
    "extra_bytes": lambda n: f"{n / 1e6:.2f} MB",
    "host_seconds": duration,
    "waits": str,
}


def show(report: Report) -> None:
    say("{cpu}, {instruction_set}, {threads} threads".format(**report["machine"]))
    if "back_end" in report:
        say(report["back_end"])
    for title in dict.fromkeys(row["benchmark"] for row in report["rows"]):
        lines = [_cells(row) for row in report["rows"] if row["benchmark"] == title]
        headers = list(dict.fromkeys(header for line in lines for header in line))
        say("", title)
        show_table(headers, ([line.get(x, "") for x in headers] for line in lines), text_columns=1)
    if verdicts := [
        (t["measure"], f"{t['value']:.2f}", t["target"], "met" if t["met"] else "MISSED")
        for t in report["targets"]
    ]:
        headers = ["measure (the worst case, unless it is a geometric mean)", "value", "target", ""]
        show_table(headers, verdicts, text_columns=1)
    for label, key in (("Skipped", "skipped"), ("FAILED", "failed")):
        for name, reason in report.get(key, {}).items():
            say(f"{label} {name}: {reason}")


def _cells(row: Row) -> dict[str, str]:
    baseline, subject, ratios = row["baseline"], row["subject"], row["ratios"]
    own = over_baseline(row)
    cells = {"case": row["case"], subject: duration(row["seconds"][subject]), "baseline": baseline}
    cells |= {"its time": duration(row["seconds"][baseline]), "time over that": f"{own:.2f}x"}
    if "range" in row:
        cells["in single rounds"] = "{:.2f} to {:.2f}".format(*row["range"])
    peer = fastest_peer(row) or baseline
    cells |= {"speed-up": f"{ratios[peer] / own:.2f}x", "over": peer}
    if rest := sorted(ratios.keys() - {baseline, subject, peer}, key=ratios.get):
        cells["and over"] = "; ".join(f"{name} {ratios[name] / own:.2f}x" for name in rest)
    for key in (key for key in _FIGURES if key in row):
        names = [name for name in (baseline, subject) if name in row[key]]
        cells[key.replace("_", " ")] = ", ".join(f"{n} {_FIGURES[key](row[key][n])}" for n in names)
    if (share := memory_spared(row)) is not None:
        cells["less by"] = f"{share:.1%}"
    return cells
