"""What `accuracy --sparse` makes of its trials: the table, the verdicts and the plot of error against speed."""

import math
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from ..ops.precision import PRECISIONS
from .accuracy_results import ERROR_FLOOR, worst
from .options import OUR_DENSE
from .output import cell, curve_chart, table
from .sparse_accuracy import Trial


@dataclass(frozen=True)
class Point:
    """One contender in one setting, at one density, over all captures."""

    contender: str
    setting: str
    asked_density: float
    density: float
    heads: int
    error: float  # the geometric mean over heads
    worst_error: float | None
    ms: float
    over_dense: float


@dataclass
class SparseResults:
    trials: list[Trial]

    @property
    def failed(self) -> bool:
        return any(point.contender in PRECISIONS and not math.isfinite(point.error) for point in self.points)

    @property
    def points(self) -> list[Point]:
        dense_ms = {trial.capture: trial.ms or 0 for trial in self.trials if trial.contender == OUR_DENSE}
        groups = defaultdict(list)
        for trial in self.trials:
            if trial.head_errors:
                groups[trial.contender, trial.setting, trial.asked_density].append(trial)
        points = []
        for key, trials in groups.items():
            errors = [error for trial in trials for error in trial.head_errors]
            mean = math.exp(statistics.fmean(math.log(max(error, ERROR_FLOOR)) for error in errors))
            density = statistics.fmean(trial.density or 0 for trial in trials)
            ms = sum(trial.ms or 0 for trial in trials)
            over_dense = sum(dense_ms[trial.capture] for trial in trials) / ms
            points.append(Point(*key, density, len(errors), mean, worst(errors), ms, over_dense))
        return points

    def as_json(self) -> dict[str, object]:
        return {"points": [asdict(point) for point in self.points], "trials": [asdict(trial) for trial in self.trials]}

    def text(self) -> str:
        legend = "Relative L2 error against dense attention in float64: geometric mean over heads, and the worst head."
        header = ["Asked", "Contender", "Setting", "Density", "Heads", "Error", "Worst", "ms", "Over dense"]
        rows = [
            [
                f"{100 * p.asked_density:g}%",
                p.contender,
                p.setting,
                f"{p.density:.1%}",
                str(p.heads),
                cell(p.error, ".4f"),
                cell(p.worst_error, ".4f"),
                cell(p.ms, ".4g"),
                cell(p.over_dense, ".2f", "x"),
            ]
            for p in self.points
        ]
        notes = dict.fromkeys(
            f"- n/a for {t.contender}, {t.setting}, on {t.capture}: {t.problem}" for t in self.trials if t.problem
        )
        return "\n\n".join(filter(None, [legend, table(header, rows), "\n".join(notes), "\n".join(self._verdicts())]))

    def _verdicts(self) -> list[str]:
        """Our default setting beside the peer's most accurate one on as many heads."""
        points, lines = self.points, []
        peers = [p for p in points if p.contender not in (*PRECISIONS, OUR_DENSE) and math.isfinite(p.error)]
        for ours in (p for p in points if p.contender in PRECISIONS and p.setting == "regrouped"):
            if rivals := [p for p in peers if (p.asked_density, p.heads) == (ours.asked_density, ours.heads)]:
                best = min(rivals, key=lambda point: point.error)
                lines.append(
                    f"- {ours.contender} at {100 * ours.asked_density:g}%: {ours.error / best.error:.2f}x the error"
                    f" (target: at most 1{'' if ours.error <= best.error else ', MISSED'}) and"
                    f" {best.ms / ours.ms:.2f}x the speed of {best.contender}'s best setting, {best.setting}."
                )
        return lines

    def draw(self, path: Path, title: str) -> None:
        curves = defaultdict(list)
        for p in sorted(self.points, key=lambda point: point.density):
            if p.contender != OUR_DENSE:
                curves[p.contender, p.setting].append((p.over_dense, p.error, f"{p.density:.0%}"))
        curve_chart(
            path,
            curves,
            ours=PRECISIONS,
            title=f"Sparse attention: error against speed, by density\n{title}",
            x_label="times as fast as ClearAttention's dense call (right is better)",
            y_label="error against dense attention (lower is better)",
        )
