import os
import subprocess
import sys

import pytest
from clearattn.ops import check


def test_a_working_machine_is_ready(command):
    status, printed = command("check")
    assert status == 0 and printed.startswith("READY"), printed
    assert "ran exact" in printed and "ran int8" in printed


def fail_to_compile(*args, **kwargs):
    raise RuntimeError("ptxas\nfailed")


@pytest.mark.parametrize(
    ("attention", "message"),
    [
        (lambda q, *args, **kwargs: q * 0, "error 1.0000"),
        (lambda q, *args, **kwargs: q / 0, "error nan"),
        (lambda *args, precision: check.F.scaled_dot_product_attention(*args), "FAILED"),
        (fail_to_compile, "RuntimeError: ptxas failed"),
    ],
    ids=["wrong numbers", "not finite", "not our kernel", "raises"],
)
def test_a_bad_result_is_reported(monkeypatch, attention, message):
    monkeypatch.setattr(check, "attention", attention)
    result = check.run_check()
    assert not result.ok and str(result).startswith("NOT READY") and message in str(result)


def test_trials_past_the_deadline_are_named_as_skipped(monkeypatch):
    monkeypatch.setattr(check, "DEADLINE_S", 0)
    verdicts = [line.split()[0] for line in check.run_check().lines if line.startswith("  ")]
    assert verdicts[0] == "ok" and verdicts[-1] == "skipped" and "FAILED" not in verdicts


def test_a_device_that_is_not_there(command):
    status, printed = command("check", "--device", " CUDA: 99")
    assert status == 1 and "torch cannot use cuda:99" in printed
    status, printed = command("check", "--device", "gpu")
    assert status == 2 and "--device must be like" in printed


def test_without_a_gpu_or_the_interpreter_it_says_why():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    arguments = [sys.executable, "-m", "clearattn", "check", "--device", "cpu"]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "stock attention will be used on cpu, because" in process.stdout
