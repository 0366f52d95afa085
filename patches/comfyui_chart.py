"""Draws a run's per-layer error and time. It uses Pillow, which ComfyUI has, so the pack needs no installation."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from ..ops.precision import ERROR_BOUNDS
from .comfyui_measure import Layer

WIDTH, PANEL_HEIGHT, BARS_HEIGHT = 900, 270, 180
LEFT, RIGHT = 80, WIDTH - 20
BACKGROUND, TEXT, GRID = "#202020", "#e0e0e0", "#404040"
OURS, STOCK, ALARM = "#4fb3ff", "#a0a0a0", "#ff7a59"

Series = tuple[str, str, list[float]]


def draw_layers(title: str, layers: Sequence[Layer]) -> torch.Tensor:
    """A ComfyUI image with one column for each layer, in the order they ran."""
    image = Image.new("RGB", (WIDTH, 2 * PANEL_HEIGHT + 40), BACKGROUND)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(17)
    draw.text((LEFT, 10), " ".join(title.split()), TEXT)
    numbers = [layer.name.removeprefix("block ") if layer.name.startswith("block ") else "-" for layer in layers]
    bound = max(ERROR_BOUNDS[precision] for layer in layers for precision, _ in layer.timings)
    errors = [("", OURS, [layer.error for layer in layers])]
    times = [
        ("ClearAttention", OURS, [layer.our_ms for layer in layers]),
        ("stock", STOCK, [layer.stock_ms for layer in layers]),
    ]
    _draw_panel(draw, 45, "Worst head's error against stock attention, by block", numbers, errors, bound)
    _draw_panel(draw, 45 + PANEL_HEIGHT, "Milliseconds over all steps, by block", numbers, times, None)
    return torch.from_numpy(np.array(image))[None] / 255


def _draw_panel(
    draw: ImageDraw.ImageDraw, top: int, heading: str, labels: list[str], series: list[Series], bound: float | None
) -> None:
    draw.text((LEFT, top), heading, TEXT)
    legend = [(name, colour) for name, colour, _ in series if name] or [(f"bound {bound}", ALARM)]
    right = float(RIGHT)
    for name, colour in reversed(legend):
        draw.text((right, top), name, colour, anchor="ra")
        right -= draw.textlength(name) + 20

    largest = max([bound or 1e-6, *(value for _, _, values in series for value in values if math.isfinite(value))])
    magnitude = 10 ** math.floor(math.log10(largest / 4))
    tick = next(step * magnitude for step in (1, 2, 5, 10, 20) if 4 * step * magnitude >= largest)
    base = top + 40 + BARS_HEIGHT

    def height_of(value: float) -> float:
        return base - BARS_HEIGHT * min(1, value / (4 * tick))

    for value in (tick * number for number in range(5)):
        draw.line((LEFT, height_of(value), RIGHT, height_of(value)), GRID)
        draw.text((LEFT - 8, height_of(value)), f"{value:g}", TEXT, anchor="rm")
    column = (RIGHT - LEFT) / len(labels)
    bar = 0.8 * column / len(series)
    for place, (_, colour, values) in enumerate(series):
        for index, value in enumerate(values):
            left = LEFT + (index + 0.1) * column + place * bar
            fill = ALARM if bound is not None and value > bound else colour
            draw.rectangle((left, height_of(value), left + max(0, bar - 1), base), fill)
    for index in range(0, len(labels), math.ceil(36 / column)):
        draw.text((LEFT + (index + 0.5) * column, base + 6), labels[index], TEXT, anchor="ma")
    if bound is not None:
        draw.line((LEFT, height_of(bound), RIGHT, height_of(bound)), ALARM, 2)
