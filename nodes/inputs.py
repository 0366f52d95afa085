"""The kinds of input that several nodes have."""

from comfy_api.latest import io

from ..patches.block_lists import parse_block_ranges


def share_input(name: str, default: float, end: str, stays: str) -> io.Input:
    return io.Float.Input(
        name,
        default=default,
        min=0.0,
        max=1.0,
        step=0.05,
        round=0.001,
        optional=True,
        advanced=True,
        tooltip=f"The share of each sampler's steps, counted from the {end} and rounded up, that stays {stays}. "
        "0.25 is two of eight steps.",
    )


def blocks_input(name: str, default: str, stay: str) -> io.Input:
    return io.String.Input(
        name,
        default=default,
        placeholder="0-2, 5, -1",
        optional=True,
        advanced=True,
        tooltip=f"Blocks that stay {stay}, such as 0-2, 5, -1. They are numbered from 0 in the order they run; "
        "-1 is the last.",
    )


def check_block_list(name: str, text: str | None) -> bool | str:
    """For `validate_inputs`, which refuses a mistyped list when the workflow is queued, before any model loads."""
    try:
        parse_block_ranges(name, text or "")
    except (TypeError, ValueError) as error:
        return str(error)
    return True
