import sys
import types

import pytest
import torch.nn.functional as F
from clearattn.__main__ import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `python -m clearattn ...` in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def peers(monkeypatch):
    """Stand-ins with the peers' signatures, since the real ones need a GPU: one is 1% off, one overwrites K."""

    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        return 1.01 * F.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)

    def sageattn(q, k, v, is_causal=False, sm_scale=None, **ignored):
        return F.scaled_dot_product_attention(q, k.zero_(), v, is_causal=is_causal, scale=sm_scale)

    monkeypatch.setitem(sys.modules, "comfy_kitchen", types.SimpleNamespace(int8_attention=int8_attention))
    monkeypatch.setitem(sys.modules, "sageattention", types.SimpleNamespace(sageattn=sageattn))
