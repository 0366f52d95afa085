"""What `accuracy` makes of its measurements: the figures over all heads, the tables and the chart."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from ..ops.precision import ERROR_BOUNDS, PRECISIONS
from .accuracy_measure import Errors, InputResult
from .output import cell, dot_chart, geometric_mean, table

# Smaller errors count as this in a geometric mean, which a single exact head would otherwise take to zero.
ERROR_FLOOR = 1e-4
MAX_CHART_ROWS = 80


@dataclass
class Totals:
    heads: int
    # Over the heads with a finite error.
    geometric_mean: float | None
    worst: float | None
    non_finite_heads: int
    heads_over_bound: int
    quantised_heads: int
    guarded_heads: int
    # Peer: the geometric mean of our error over its error, on the heads where both are finite.
    over_peer: dict[str, float | None]


def worst(errors: Iterable[float]) -> float | None:
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error, default=None)


@dataclass
class AccuracyResults:
    inputs: list[InputResult]

    @property
    def names(self) -> list[str]:
        return list(self.inputs[0].contenders)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.names if name not in PRECISIONS]

    @property
    def failed(self) -> bool:
        return any(self.totals(name).heads_over_bound for name in self.names)

    def counted(self, name: str) -> list[InputResult]:
        """The inputs that `name` served itself: what stock attention served for us is not our figure."""
        return [r for r in self.inputs if r.contenders[name].heads and not r.contenders[name].fell_back]

    def totals(self, name: str) -> Totals:
        measured = [result.contenders[name] for result in self.counted(name)]
        heads = [error for errors in measured for error in errors.heads]
        finite = [max(error, ERROR_FLOOR) for error in heads if math.isfinite(error)]
        return Totals(
            len(heads),
            geometric_mean(finite),
            worst(heads),
            len(heads) - len(finite),
            sum(errors.heads_over_bound for errors in measured),
            sum(errors.quantised_heads for errors in measured),
            sum(errors.guarded_heads for errors in measured),
            {peer: self._ratio(name, peer) for peer in self.peers if name in PRECISIONS},
        )

    def _ratio(self, name: str, peer: str) -> float | None:
        return geometric_mean(
            max(ours, ERROR_FLOOR) / max(theirs, ERROR_FLOOR)
            for result in self.counted(name)
            for ours, theirs in zip(result.contenders[name].heads, result.contenders[peer].heads, strict=False)
            if math.isfinite(ours) and math.isfinite(theirs)
        )

    def as_json(self) -> dict[str, object]:
        return {
            "totals": {name: asdict(self.totals(name)) for name in self.names},
            "inputs": [asdict(result) | {"shape": result.shape._asdict()} for result in self.inputs],
        }

    def text(self) -> str:
        rows = [
            [
                result.name,
                ", ".join(map(str, result.shape)),
                result.dtype,
                *map(_worst_cell, result.contenders.values()),
            ]
            for result in self.inputs
        ]
        legend = "Worst head's relative L2 error against float64. In brackets: 8-bit heads redone by the guard."
        by_input = table(["Input", "B, H, Lq, Lk, D", "Type", *self.names], rows)
        return "\n\n".join(filter(None, [legend, by_input, "\n".join(self._notes()), self._totals_table()]))

    def _notes(self) -> list[str]:
        notes = []
        for result in self.inputs:
            if result.heads_without_answer:
                notes.append(f"- {result.name}: {result.heads_without_answer} heads attend to a NaN or Inf; left out.")
            for name, errors in result.contenders.items():
                if errors.declined:
                    notes.append(f"- n/a for {name}: {errors.declined}")
                elif errors.fell_back:
                    notes.append(f"- Left out of the totals for {name}: {errors.route}")
        return list(dict.fromkeys(notes))

    def _totals_table(self) -> str:
        header = ["All heads", "Heads", "Geometric mean", "Worst", "NaN or Inf", "Over bound", "Ran in 8 bits"]
        header += ["Guard redid", *(f"Over {peer}'s" for peer in self.peers)]
        rows = []
        for name in self.names:
            t = self.totals(name)
            row = [name, str(t.heads), cell(t.geometric_mean, ".4f"), cell(t.worst, ".4f"), str(t.non_finite_heads)]
            if name in PRECISIONS:
                share = f"{t.guarded_heads} ({t.guarded_heads / t.quantised_heads:.1%})" if t.quantised_heads else ""
                row += [str(t.heads_over_bound), str(t.quantised_heads), share]
                row += [cell(ratio, ".2f", "x") for ratio in t.over_peer.values()]
            rows.append(row + [""] * (len(header) - len(row)))
        return table(header, rows)

    def draw(self, path: Path, title: str) -> None:
        rows = {
            result.name: {
                name: error
                for name, errors in result.contenders.items()
                if not errors.fell_back and (error := worst(errors.heads)) is not None
            }
            for result in self.inputs[:MAX_CHART_ROWS]
        }
        shown = f", first {MAX_CHART_ROWS} inputs" if len(self.inputs) > MAX_CHART_ROWS else ""
        dot_chart(
            path,
            rows,
            ours=PRECISIONS,
            title=f"Error of the worst head against float64{shown}\n{title}",
            axis_label=f"relative L2 error (left is better; 0 is drawn at {ERROR_FLOOR:g}, NaN and over 1 at 1)",
            guides={"bound: exact": ERROR_BOUNDS["exact"], "auto": ERROR_BOUNDS["auto"], "fast": ERROR_BOUNDS["fast"]},
            limits=(ERROR_FLOOR, 1),
        )


def _worst_cell(errors: Errors) -> str:
    error = worst(errors.heads)
    if error is None:
        return "n/a"
    text = f"{error:.4f}" if error < 10 else f"{error:.2g}"
    if errors.fell_back:
        return f"{text} (stock)"
    if errors.guarded_heads:
        text += f" ({errors.guarded_heads}/{errors.quantised_heads})"
    return f"{text} OVER" if errors.heads_over_bound else text
