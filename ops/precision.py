"""The precisions a caller can ask for, and the error each promises."""

# Relative L2 error against float64, per head.
ERROR_BOUNDS = {"auto": 0.03, "fast": 0.06, "int8": 0.03, "fp8": 0.06, "exact": 0.005}
# The same for each gradient.
GRADIENT_BOUNDS = {"auto": 0.04, "fast": 0.08, "int8": 0.04, "fp8": 0.08, "exact": 0.01}
PRECISIONS = tuple(ERROR_BOUNDS)


def parse_precision(precision: object) -> str:
    """The canonical spelling of `precision`, whatever its letter case and surrounding spaces."""
    name = precision.strip().lower() if isinstance(precision, str) else None
    if name not in ERROR_BOUNDS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    return name
