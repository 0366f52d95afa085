"""A small run of `tools/stress.py`, and proof that it notices each kind of fault."""

import importlib
import itertools
import re
from pathlib import Path

import clearattn
import pytest
import torch


@pytest.fixture
def stress(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tools")
    return lambda *arguments: (importlib.import_module("stress").main(arguments), capsys.readouterr().out)


def test_a_small_run(stress):
    calls = "4" if torch.cuda.is_available() else "10"
    status, printed = stress("--calls", calls, "--variants", calls)
    assert status == 0 and f"{calls} calls, 0 failed" in printed and "calls on int8" in printed, printed


def spoil_the_repeat():
    turns = itertools.count()
    return lambda out, k: out * (1.01 if next(turns) % 2 else 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out, k: out * 1.05, r"out: 0\.0[45]\d*, over 0\.03"),
        (lambda out, k: out + torch.empty_like(out) * 0, "out: nan"),
        (spoil_the_repeat(), "elements that differ in the repeat"),
        (lambda out, k: (k.detach().add_(1), out)[1], "elements that differ in an input"),
        (lambda out, k: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["error", "unwritten", "repeat", "mutation", "exception"],
)
def test_a_fault_is_printed_with_a_seed_that_repeats_it(stress, monkeypatch, fault, message):
    attention, plain = clearattn.attention, importlib.import_module("stress_calls").Variant(precision="auto")
    monkeypatch.setattr("stress.draw_variant", lambda number: plain)
    monkeypatch.setattr(
        clearattn, "attention", lambda q, k, *rest, **options: fault(attention(q, k, *rest, **options), k)
    )
    status, printed = stress("--calls", "2", "--shard", "1/2")
    assert status == 1 and re.search(f"FAILED 0.0: .*{message}", printed, re.DOTALL), printed
    status, again = stress("--repeat", "0.0")
    assert status == 1 and again.splitlines()[1:3] == printed.splitlines()[1:3]
