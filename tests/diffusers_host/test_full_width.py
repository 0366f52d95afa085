"""Full-width Flux and Wan blocks, at real sequence lengths, run on the 8-bit kernels and match stock attention."""

import clearattn
import pytest
import torch
from clearattn.cli.model_steps import flux_step, wan_step
from clearattn.ops.precision import ERROR_BOUNDS
from clearattn.ops.report import TORCH_IS_FASTER
from small_models import relative_error

pytestmark = pytest.mark.gpu
STEPS = {
    "flux": lambda device: flux_step(device, double_blocks=1, single_blocks=1),
    "wan": lambda device: wan_step(device, blocks=1),
}


def run_with_layer_outputs(step):
    """The residual stream would hide attention's error, so each attention layer's own output is kept too."""
    outputs = {}

    def keep(name, out):
        outputs[name] = torch.cat(out, dim=1) if isinstance(out, tuple) else out.clone()

    hooks = [
        layer.register_forward_hook(lambda _, __, out, name=name: keep(name, out))
        for name, layer in step.model.named_modules()
        if hasattr(layer, "processor")
    ]
    outputs["model"] = step()
    for hook in hooks:
        hook.remove()
    return outputs


@pytest.mark.parametrize("precision", ["auto", "int8", "fp8"])
@pytest.mark.parametrize("family", STEPS)
def test_blocks_match_stock_on_the_8_bit_kernels(family, precision, device):
    if precision == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8")
    step = STEPS[family](device)
    stock = run_with_layer_outputs(step)
    step.model.set_attn_processor(clearattn.AttnProcessor(precision=precision))
    errors = {name: relative_error(out, stock[name]) for name, out in run_with_layer_outputs(step).items()}
    report = clearattn.report()
    print(f"\n{step.name}, {precision}:", *(f"{name} {error:.4f}" for name, error in errors.items()), report, sep="\n")

    assert len(errors) == 3 and all(error < ERROR_BOUNDS[precision] for error in errors.values())
    # Wan's second call is cross attention, which `auto` may leave to torch.
    chose_torch = report.fallbacks.pop(TORCH_IS_FASTER, 0) if (family, precision) == ("wan", "auto") else 0
    assert report.calls.total() + chose_torch == 2 and not report.fallbacks
    self_attention_routes = [route for route, shape in report.calls if shape.keys == step.tokens]
    assert self_attention_routes and all(route.startswith(("int8", "fp8")) for route in self_attention_routes)
    assert report.guarded_heads <= report.quantised_heads / 10
