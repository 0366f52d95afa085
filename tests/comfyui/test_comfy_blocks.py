"""The block list as people type it, and the share of exact steps."""

import pytest
from clearattn.patches import block_lists
from clearattn.patches.steps import step_at


def resolve_blocks(text, count):
    return block_lists.resolve_blocks("exact_blocks", block_lists.parse_block_ranges("exact_blocks", text), count)


def is_exact_step(sigma, schedule, first, last):
    step = step_at(sigma, schedule[:-1])
    return step.is_in_first(first) or step.is_in_last(last)


@pytest.mark.parametrize(
    "text",
    [
        "0-2, 5, -1",
        " 0 - 2 ,5,  -1, ",
        "0..2; 5; 9",
        "0 1 2 5, -1",
        "[0, 1, 2, 5, -1]",
        "0-2\n5\r-1--1\r\n",
        "0\N{EN DASH}2\N{FULLWIDTH COMMA}5\N{IDEOGRAPHIC COMMA}\N{MINUS SIGN}1",
        "-10--8, 05, 9 - -1, 1",
    ],
)
def test_spellings_of_one_list(text):
    assert resolve_blocks(text, 10) == {0, 1, 2, 5, 9}


@pytest.mark.parametrize("text", ["", "  ", ","])
def test_an_empty_list_suits_any_model(text):
    assert resolve_blocks(text, 0) == set()


@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        ("5 -1", 10, "ambiguous"),
        ("first", 10, "cannot read 'first'"),
        ("1.5", 10, "cannot read"),
        ("0:2", 10, "cannot read"),
        ("3-", 10, "cannot read"),
        ("1-2-3", 10, "cannot read"),
        ("5-2", 10, "backwards"),
        ("10", 10, "no block 10; this model has blocks 0 to 9"),
        ("-11", 10, "no block -11"),
        ("0-99999999999999", 10, "no block"),
        pytest.param("1," * 5000, 10, "longer than", id="too-long"),
        ("0", 0, "does not number"),
    ],
)
def test_bad_lists_are_explained(text, count, message):
    with pytest.raises(ValueError, match=f"exact_blocks.*{message}"):
        resolve_blocks(text, count)


@pytest.mark.parametrize(
    ("first", "last", "exact"),
    [(0, 0, []), (0.3, 0, [0, 1, 2]), (0, 0.01, [9]), (0.1, 0.2, [0, 8, 9]), (0.7, 0.7, list(range(10)))],
)
def test_shares_count_steps_whatever_the_schedule(first, last, exact):
    schedule = [14.6 * 0.5**step for step in range(10)] + [0.0]
    assert [step for step in range(10) if is_exact_step(schedule[step], schedule, first, last)] == exact
    # Second-order samplers also call the model between two sigmas.
    assert [step for step in range(10) if is_exact_step(0.7 * schedule[step], schedule, first, last)] == exact
