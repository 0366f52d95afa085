"""LoRAs get stock attention's gradients from our backward pass."""

from concurrent.futures import ThreadPoolExecutor

import clearattn
import pytest
import torch
from clearattn.ops.precision import GRADIENT_BOUNDS
from small_models import build, relative_error
from test_apply import CountingProcessor
from test_features import add_lora
from torch.nn.attention import SDPBackend, sdpa_kernel


def lora_case(family, device, dtype=torch.float16):
    case = build(family, device, dtype)
    add_lora(case)
    case.model.train()
    return case


def lora_gradients(case, loss):
    """The backward pass runs on another thread, as it does on a GPU."""
    weights = [weight for weight in case.model.parameters() if weight.requires_grad]
    with ThreadPoolExecutor(1) as pool:
        return torch.cat([gradient.flatten() for gradient in pool.submit(torch.autograd.grad, loss, weights).result()])


def loss_of(case, model=None):
    return case.run(model).float().square().sum()


def stock_gradients(case):
    """From the math backend, which works in float32: on a GPU, the default one gives NaN for the float16 Flux."""
    with sdpa_kernel(SDPBackend.MATH):
        return lora_gradients(case, loss_of(case))


def assert_trained(gradients, stock, precision, forward_calls, backward_calls):
    report = clearattn.report()
    assert not report.fallbacks
    counts = {route.split()[0]: count for route, count in report.routes.items()}
    assert counts == {precision: forward_calls, "backward": backward_calls}
    assert relative_error(gradients, stock) < GRADIENT_BOUNDS[precision]


@pytest.mark.parametrize(("family", "precision", "layers"), [("qwen_image", "int8", 2), ("pixart", "exact", 2)])
def test_masked_models_train_with_gradient_checkpointing(family, precision, layers, device):
    case = lora_case(family, device)
    case.model.enable_gradient_checkpointing()
    stock = stock_gradients(case)
    clearattn.apply(case.model, precision=precision)
    assert_trained(lora_gradients(case, loss_of(case)), stock, precision, 2 * layers, layers)


def test_a_users_processor_trains_with_gradient_checkpointing(device):
    case = lora_case("pixart", device)
    case.model.set_attn_processor(CountingProcessor())
    case.model.enable_gradient_checkpointing()
    stock = stock_gradients(case)
    clearattn.apply(case.model, precision="exact")
    assert_trained(lora_gradients(case, loss_of(case)), stock, "exact", 4, 2)


def test_a_float32_model_trains_under_autocast_with_gradient_checkpointing(device):
    case = lora_case("flux", device, torch.float32)
    case.model.enable_gradient_checkpointing()
    stock = stock_gradients(case)
    clearattn.apply(case.model, precision="exact")
    with torch.autocast(device.type, torch.float16):
        loss = loss_of(case)
    assert_trained(lora_gradients(case, loss), stock, "exact", 4, 2)


def test_a_compiled_model_trains_with_gradient_checkpointing(device):
    torch.compiler.reset()
    case = lora_case("flux", device)
    case.model.enable_gradient_checkpointing()
    stock = stock_gradients(case)
    clearattn.apply(case.model, precision="exact")
    compiled = torch.compile(case.model, fullgraph=True, backend="aot_eager")
    assert_trained(lora_gradients(case, loss_of(case, compiled)), stock, "exact", 4, 2)
