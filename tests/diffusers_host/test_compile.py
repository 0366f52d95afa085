"""Models on our kernels compile to one graph and replay from CUDA graphs."""

import clearattn
import pytest
import torch
from small_models import assert_served, assert_stock_ran, build, relative_error, run_stock
from test_apply import CountingProcessor
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_near_eager(title, out, eager, bound):
    error = relative_error(out, eager)
    print(f"\n{title}: {error:.5f} from eager, on", *clearattn.report().routes)
    assert error < bound


@pytest.mark.parametrize(
    ("family", "precision"), [("sd15", "exact"), ("flux", "int8"), ("qwen_image", "exact"), ("wan", "exact")]
)
def test_fullgraph_compile_matches_eager(family, precision, device):
    case = build(family, device)
    # Pipelines pass such options, which has the model edit a dict before it reads the processor's signature.
    options = {"sd15": "cross_attention_kwargs", "flux": "joint_attention_kwargs"}.get(family, "attention_kwargs")
    case.inputs[options] = {"scale": 1.0}
    _, calls = run_stock(case.run)
    clearattn.apply(case.model, precision=precision)
    compiled = case.run(torch.compile(case.model, fullgraph=True, backend="aot_eager"))
    assert_served(calls, precision)
    assert_near_eager(f"{family}, one graph", compiled, case.run(), 0.005)


def test_a_users_processor_compiles_too(device):
    case = build("pixart", device)
    case.model.set_attn_processor(CountingProcessor())
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model, precision="exact")
    assert relative_error(case.run(torch.compile(case.model, fullgraph=True, backend="aot_eager")), stock) < 0.005
    assert_served(calls, "exact")


def test_repeated_blocks_share_a_graph_and_follow_apply_and_remove(device):
    case = build("wan", device)
    _, calls = run_stock(case.run)
    counter = CompileCounterWithBackend("eager")
    case.model.compile_repeated_blocks(fullgraph=True, backend=counter)
    stock = case.run()
    stock_graphs = counter.frame_count
    assert_stock_ran()

    clearattn.apply(case.model, precision="exact")
    case.run()
    assert_served(calls, "exact")
    assert counter.frame_count == 2 * stock_graphs

    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)
    assert_stock_ran()


def test_a_graph_break_inside_a_processor_keeps_our_model_and_a_stock_one_apart(device):
    ours, other = build("flux", device), build("flux", device)
    _, calls = run_stock(other.run)
    clearattn.apply(ours.model, precision="exact")
    for case, expected_calls in [(other, 0), (ours, calls), (other, 0)]:
        case.model.transformer_blocks[0].attn.norm_q.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        case.run(torch.compile(case.model, backend="eager"))
        assert_served(expected_calls, "exact")


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_inputs(device):
    case = build("wan", device)
    _, calls = run_stock(case.run)
    clearattn.apply(case.model, precision="int8")
    first = case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    assert_served(2 * calls, "int8")
    case.inputs["hidden_states"].normal_()
    graph.replay()
    assert_near_eager("CUDA graph", replayed, case.run(), 0.005)
    assert relative_error(replayed, first) > 0.005


@pytest.mark.gpu
def test_inductor_with_cuda_graphs_follows_new_inputs(device):
    case = build("wan", device)
    clearattn.apply(case.model, precision="int8")
    compiled = torch.compile(case.model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        case.inputs["hidden_states"].normal_()
        assert_near_eager("Inductor", case.run(compiled), case.run(), 0.03)
    report = clearattn.report()
    assert not report.fallbacks
    # Four calls a step. Four eager steps are counted, and the compiled ones until the graph replays them unseen.
    assert 16 < report.calls.total() < 32
