"""Memory stays flat over many calls and linear in length, and running out of it does no harm."""

import random
import time
from contextlib import contextmanager, suppress

import clearattn
import pytest
import torch
from clearattn.kernels import launch
from clearattn.ops.precision import ERROR_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from entry_points import assert_served, both_passes, check, gaussian, gaussian_qkv
from harness import DEVICE

pytestmark = pytest.mark.gpu


def settled_bytes():
    time.sleep(0.2)  # autograd's thread lets go of its last tensors after the caller has gone on
    return torch.cuda.memory_allocated()


def peak_bytes(fn):
    """Beyond what is held already, and once nothing is left to compile or try out."""
    fn()
    held = settled_bytes()
    torch.cuda.reset_peak_memory_stats()
    fn()
    return torch.cuda.max_memory_allocated() - held


@contextmanager
def room_for(size):
    """This process may take only `size` more bytes. Ballast fills the gaps in what torch's allocator holds already."""
    torch.cuda.empty_cache()
    reserved, total = torch.cuda.memory_reserved(), torch.cuda.get_device_properties(DEVICE).total_memory
    ballast = []
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2**25, dtype=torch.uint8, device=DEVICE))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_1000_lengths_leave_memory_flat_and_compile_few_kernels(entry):
    inputs, rng = gaussian_qkv(1, 2, 3000, 3000), random.Random(0)
    upstream, compiled_at_first = entry.upstream(*inputs[::2]), len(launch.loaded_kernels)

    def run(calls):
        for _ in range(calls):
            queries, keys = rng.randint(200, 3000), rng.randint(200, 3000)
            q, k, v = (x[:, :, :tokens] for x, tokens in zip(inputs, (queries, keys, keys), strict=True))
            both_passes(entry.bind(q, k), (q, k, v), None if upstream is None else upstream[:, :, :queries])

    run(100)
    held = settled_bytes()
    run(900)
    assert_served(entry)
    assert settled_bytes() <= held
    assert len(launch.loaded_kernels) - compiled_at_first <= (30 if entry.has_backward else 50)


@pytest.mark.parametrize("with_backward", [False, True], ids=["forward", "backward"])
def test_memory_is_linear_in_length(entry, with_backward):
    if with_backward and not entry.has_backward:
        pytest.skip("it has no backward pass")

    def peak_in_q(tokens):
        q, k, v = gaussian_qkv(1, 24, tokens, tokens)
        attend, upstream = entry.bind(q, k), entry.upstream(q, v)
        run = (lambda: both_passes(attend, (q, k, v), upstream)) if with_backward else (lambda: attend(q, k, v))
        return peak_bytes(run) / q.nbytes

    short, long = peak_in_q(4608), peak_in_q(46080)
    assert clearattn.report().calls and not clearattn.report().fallbacks
    assert long <= 1.1 * short and long <= (8 if with_backward or entry.route == "sparse" else 3)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_grouped_heads_with_a_float_mask_store_no_scores(precision):
    q, k, v = (gaussian(1, heads, 16000, 128, seed=seed) for seed, heads in enumerate((28, 4, 4)))
    mask = gaussian(16000, 16000, seed=3)

    def attend(q, k, v):
        return clearattn.attention(q, k, v, mask, precision=precision)

    assert peak_bytes(lambda: both_passes(attend, (q, k, v), q)) < mask.nbytes
    expected = reference_attention(q[:, -1:], k[:, -1:], v[:, -1:], mask)
    assert head_errors(attend(q, k, v)[:, -1:], expected).max() <= ERROR_BOUNDS[precision]
    assert not clearattn.report().fallbacks


@pytest.mark.parametrize("room_in_q", [0.5, 1.25, 3])
def test_running_out_raises_torchs_error_and_the_next_call_works(entry, room_in_q):
    """The room runs out at the output, at the scratch memory, or at the gradients."""
    q, k, v = gaussian_qkv(16, 24, 1024, 1024)
    expected, attend, upstream = check(entry, q, k, v, last_head_only=True), entry.bind(q, k), entry.upstream(q, v)
    with room_for(room_in_q * q.nbytes), pytest.raises(torch.OutOfMemoryError):
        both_passes(attend, (q, k, v), upstream)
    results = both_passes(attend, (q, k, v), upstream)
    assert_served(entry)
    assert all(map(torch.equal, results, expected))
