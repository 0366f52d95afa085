"""What `bench` makes of its measurements: ratios, targets, tables and the chart."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..ops.precision import PRECISIONS
from .bench_cases import Case
from .bench_measure import Measurement
from .options import OUR_DENSE, PEERS
from .output import cell, dot_chart, geometric_mean, table


@dataclass(frozen=True)
class CaseResult:
    case: Case
    measurements: dict[str, Measurement]

    @property
    def times(self) -> dict[str, float]:
        """The milliseconds of every contender that gave the right answer."""
        return {name: m.ms for name, m in self.measurements.items() if m.ms is not None and not m.problem}

    def fastest(self, rivals: Sequence[str]) -> str | None:
        times = self.times
        return min((name for name in rivals if name in times), key=times.__getitem__, default=None)

    def speed(self, name: str, rivals: Sequence[str]) -> float | None:
        """How many times as fast `name` is as the fastest of `rivals`."""
        rival = self.fastest(rivals)
        return self.times[rival] / self.times[name] if rival and name in self.times else None


@dataclass
class BenchResults:
    cases: list[CaseResult]

    @property
    def yardsticks(self) -> list[str]:
        """What the targets are multiples of."""
        return list(dict.fromkeys(result.case.yardstick for result in self.cases))

    @property
    def with_backward(self) -> bool:
        return any(result.case.with_backward for result in self.cases)

    @property
    def precisions(self) -> list[str]:
        return [name for name in PRECISIONS if any(name in result.measurements for result in self.cases)]

    @property
    def failed(self) -> bool:
        return any(m.problem.startswith("FAILED") for result in self.cases for m in result.measurements.values())

    def meets_target(self, result: CaseResult, name: str) -> bool | None:
        target, rivals = result.case.targets.get(name), result.case.rivals
        if target is None or result.fastest(rivals) is None:
            return None
        return (result.speed(name, rivals) or 0) >= target

    def mean_speed(self, name: str, *, long_dense_only: bool = False) -> float | None:
        chosen = [result for result in self.cases if result.case.is_long_dense or not long_dense_only]
        return geometric_mean(speed for result in chosen if (speed := result.speed(name, PEERS)))

    def as_json(self) -> dict[str, object]:
        cases = [
            asdict(result.case)
            | {
                "best_peer": result.fastest(PEERS),
                "contenders": {
                    name: asdict(measurement)
                    | {
                        "over_yardstick": result.speed(name, result.case.rivals),
                        "over_best_peer": result.speed(name, PEERS),
                        "meets_target": self.meets_target(result, name),
                    }
                    for name, measurement in result.measurements.items()
                },
            }
            for result in self.cases
        ]
        means = {
            name: {"all": self.mean_speed(name), "long_dense": self.mean_speed(name, long_dense_only=True)}
            for name in self.precisions
        }
        return {"yardstick": ", ".join(self.yardsticks), "geometric_mean_over_best_peer": means, "cases": cases}

    def details(self) -> str:
        rows = [
            [
                result.case.name,
                name,
                cell(m.ms, ".4g"),
                cell(m.host_us, ".0f"),
                cell(m.peak_memory_in_q, ".2f"),
                cell(m.error, ".4f"),
                *([", ".join(f"{error:.4f}" for error in m.gradient_errors)] if self.with_backward else []),
                "; ".join(
                    filter(
                        None,
                        [
                            m.problem,
                            m.route,
                            cell(m.density, ".1%", " computed"),
                            cell(m.guarded_heads or None, "d", " heads redone"),
                        ],
                    )
                ),
            ]
            for result in self.cases
            for name, m in result.measurements.items()
        ]
        errors = ["Error", "Error of dQ, dK, dV"] if self.with_backward else ["Error"]
        return table(["Case", "Contender", "ms", "Host us", "Peak memory / Q", *errors, "Route"], rows)

    def summary(self) -> str:
        is_mixed = len(self.yardsticks) > 1
        label = "yardstick" if is_mixed else self.yardsticks[0]
        header = ["Case", "B, H, Lq, Lk, D", "Best peer, ms", *(["Yardstick"] if is_mixed else [])]
        has_dense = any(OUR_DENSE in result.measurements for result in self.cases)
        header += ["Our dense call, ms"] if has_dense else []
        header += [column for name in self.precisions for column in (f"{name}, ms", f"over {label} (target)")]
        rows = []
        for result in self.cases:
            peer = result.fastest(PEERS)
            row = [result.case.name, result.case.shape, f"{result.times[peer]:.4g} {peer}" if peer else ""]
            row += [result.case.yardstick] if is_mixed else []
            row += [cell(result.times.get(OUR_DENSE), ".4g")] if has_dense else []
            for name in self.precisions:
                verdict, measurement = self.meets_target(result, name), result.measurements[name]
                target = "" if verdict is None else f" ({result.case.targets[name]:g}{'' if verdict else ', MISSED'})"
                ms = cell(measurement.ms, ".4g", " (stock)" if measurement.fell_back else "")
                row += [
                    measurement.problem.split(":")[0] or ms,
                    cell(result.speed(name, result.case.rivals), ".2f", "x") + target,
                ]
            rows.append(row)
        return "\n\n".join([table(header, rows), *map(self._verdict, self.precisions), *self._growth()])

    def _growth(self) -> Iterator[str]:
        """How time and memory grew from a case to its longer form."""
        by_name = {result.case.name: result for result in self.cases}
        for long in self.cases:
            if (short := by_name.get(long.case.grown_from)) is None:
                continue
            length = long.case.keys / short.case.keys
            for name in (name for name in self.precisions if name in long.times and name in short.times):
                times = long.times[name] / short.times[name]
                text = f"{name}: {length:.3g}x the length of {short.case.name} is {length**2:.3g}x the arithmetic,"
                text += f" and takes {times:.3g}x the time{'' if times <= length**2 else ' (MISSED)'}"
                before, after = (result.measurements[name].peak_memory_in_q for result in (short, long))
                yield f"{text} and {length * after / before:.3g}x the memory." if before and after else f"{text}."

    def _verdict(self, name: str) -> str:
        speeds = {result.case.name: speed for result in self.cases if (speed := result.speed(name, PEERS))}
        if not speeds:
            return f"{name}: no case has both its time and a peer's."
        text = f"{name}: {self.mean_speed(name):.2f}x the best peer of each case"
        text += f" (geometric mean over {len(speeds)} of {len(self.cases)} cases)."
        long_dense = [r.case.name for r in self.cases if r.case.is_long_dense and r.case.name in speeds]
        if long_dense:
            text += f" Long dense cases: {', '.join(f'{case} {speeds[case]:.2f}x' for case in long_dense)}."
        verdicts = [verdict for result in self.cases if (verdict := self.meets_target(result, name)) is not None]
        if verdicts:
            text += f" Meets {sum(verdicts)} of {len(verdicts)} targets, which are set for an H100 or H200."
        host_us = statistics.median(us for result in self.cases if (us := result.measurements[name].host_us))
        return f"{text} Median host time {host_us:.0f} us."

    def draw(self, path: Path, title: str) -> None:
        rows = {
            result.case.name: {name: speed for name in result.times if (speed := result.speed(name, PEERS))}
            for result in self.cases
        }
        dot_chart(
            path,
            rows,
            ours=PRECISIONS,
            title=f"Speed of {'forward plus backward' if self.with_backward else 'the whole call'}\n{title}",
            axis_label="times as fast as the best peer of the case (right is better; under 0.2 is drawn at 0.2)",
            guides={"best peer": 1},
            limits=(0.2, math.inf),
        )
