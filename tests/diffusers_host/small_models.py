"""Small random-weight configurations of diffusers' model families, each with inputs for one step."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Barrier

import clearattn
import diffusers
import torch
from torch.overrides import TorchFunctionMode

TEXT = 9
ROPE = (8, 12, 12)


@dataclass
class Case:
    model: torch.nn.Module
    inputs: dict
    unmasked: dict = field(default_factory=dict)  # The inputs to replace so that padding is no longer hidden.

    def to(self, device, dtype=torch.float16):
        torch.nn.Module.to(self.model.eval(), device, dtype)

        def move(x):
            if not isinstance(x, torch.Tensor):
                return x
            return x.to(device, dtype) if x.is_floating_point() else x.to(device)

        self.inputs, self.unmasked = torch.utils._pytree.tree_map(move, (self.inputs, self.unmasked))
        return self

    def run(self, model=None, **changes):
        with torch.set_grad_enabled(self.model.training):
            out = (self.model if model is None else model)(**self.inputs | changes, return_dict=False)[0]
        return torch.stack(out) if isinstance(out, list) else out


def text_mask(dtype=torch.bool):
    """Trailing padding in one prompt; leading padding and a hole in the other."""
    return torch.tensor([[1, 1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 1, 1, 1]]).to(dtype)


def text(*widths):
    return 3 * torch.randn(2, TEXT, *widths)


def timestep(value=500.0):
    return torch.full((2,), value)


def grid_ids(axes=3):
    ids = torch.zeros(16, axes)
    ids[:, 1:3] = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    return ids


UNET = dict(block_out_channels=(32, 80), layers_per_block=1, norm_num_groups=8, cross_attention_dim=32)
UNET |= dict(down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), attention_head_dim=2)
FLUX = dict(in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2)
FLUX |= dict(joint_attention_dim=32, axes_dims_rope=ROPE)


def unet_case(extra_inputs, **config):
    model = diffusers.UNet2DConditionModel(**UNET, sample_size=8, up_block_types=("UpBlock2D", "UpBlock2D"), **config)
    inputs = dict(sample=torch.randn(2, 4, 8, 8), timestep=timestep(), encoder_hidden_states=text(32))
    return Case(model, inputs | extra_inputs)


def sd15():
    case = unet_case(dict(encoder_attention_mask=text_mask()))
    case.unmasked = dict(encoder_attention_mask=None)
    return case


def sdxl():
    conditions = dict(text_embeds=torch.randn(2, 16), time_ids=torch.rand(2, 6))
    return unet_case(
        dict(added_cond_kwargs=conditions),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=64,
    )


def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, caption_projection_dim=64, pooled_projection_dim=16,
        qk_norm="rms_norm",
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 8, 8), encoder_hidden_states=text(32), timestep=timestep())
    return Case(model, inputs | dict(pooled_projections=torch.randn(2, 16)))


def flux_inputs(axes=3):
    inputs = dict(hidden_states=torch.randn(2, 16, 8), encoder_hidden_states=text(32), timestep=timestep(0.5))
    return inputs | dict(img_ids=grid_ids(axes), txt_ids=torch.zeros(TEXT, axes))


def flux():
    model = diffusers.FluxTransformer2DModel(**FLUX, pooled_projection_dim=16)
    return Case(model, flux_inputs() | dict(pooled_projections=torch.randn(2, 16)))


def flux2():
    config = FLUX | dict(axes_dims_rope=(8, 8, 8, 8), guidance_embeds=False)
    return Case(diffusers.Flux2Transformer2DModel(**config), flux_inputs(axes=4))


def chroma():
    model = diffusers.ChromaTransformer2DModel(**FLUX, approximator_hidden_dim=32, approximator_layers=1)
    mask = torch.cat([text_mask(torch.float32), torch.ones(2, 16)], dim=1)
    return Case(model, flux_inputs() | dict(attention_mask=mask), dict(attention_mask=None))


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, axes_dims_rope=ROPE,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 16, 16), encoder_hidden_states=text(32), timestep=timestep(0.5))
    inputs |= dict(encoder_hidden_states_mask=text_mask(), img_shapes=[[(1, 4, 4)]] * 2)
    return Case(model, inputs, dict(encoder_hidden_states_mask=torch.ones(2, TEXT, dtype=torch.bool)))


def z_image():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=64, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32,
        axes_dims=list(ROPE), axes_lens=[128, 32, 32],
    )  # fmt: skip
    torch.nn.init.normal_(model.x_pad_token)
    torch.nn.init.normal_(model.cap_pad_token)
    # The model pads prompts to multiples of 32 and masks the shorter one.
    prompts = [torch.randn(TEXT, 32), torch.randn(40, 32)]
    return Case(model, dict(x=list(torch.randn(2, 4, 1, 8, 8)), t=timestep(0.5), cap_feats=prompts))


def krea2():
    model = diffusers.Krea2Transformer2DModel(
        in_channels=8, num_layers=1, attention_head_dim=32, num_attention_heads=2, num_key_value_heads=1,
        intermediate_size=64, text_hidden_dim=32, num_text_layers=3, text_num_attention_heads=1,
        text_num_key_value_heads=1, text_intermediate_size=32, num_layerwise_text_blocks=1, num_refiner_text_blocks=1,
        axes_dims_rope=ROPE,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 16, 8), encoder_hidden_states=text(3, 32), timestep=timestep(0.5))
    inputs |= dict(position_ids=torch.cat([torch.zeros(TEXT, 3), grid_ids()]), encoder_attention_mask=text_mask())
    return Case(model, inputs, dict(encoder_attention_mask=None))


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, in_channels=4, out_channels=4, text_dim=32, ffn_dim=64,
        num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 2, 8, 8), encoder_hidden_states=text(32), timestep=timestep())
    return Case(model, inputs)


def hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=32, num_layers=1, num_single_layers=1,
        num_refiner_layers=1, guidance_embeds=False, text_embed_dim=32, pooled_projection_dim=16, rope_axes_dim=ROPE,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 2, 4, 4), encoder_hidden_states=text(32), timestep=timestep())
    mask = torch.arange(TEXT) < torch.tensor([[3], [6]])
    inputs |= dict(encoder_attention_mask=mask, pooled_projections=torch.randn(2, 16))
    return Case(model, inputs, dict(encoder_attention_mask=torch.ones_like(mask)))


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=64,
        num_layers=1, caption_channels=32,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 32, 8), encoder_hidden_states=text(32), timestep=timestep())
    inputs |= dict(encoder_attention_mask=text_mask(), num_frames=2, height=4, width=4)
    return Case(model, inputs, dict(encoder_attention_mask=None))


def cogvideox():
    model = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, in_channels=4, out_channels=4, time_embed_dim=16,
        text_embed_dim=32, num_layers=1, sample_width=8, sample_height=8, sample_frames=5, max_text_seq_length=TEXT,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 2, 4, 8, 8), encoder_hidden_states=text(32), timestep=timestep())
    return Case(model, inputs)


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2, attention_head_dim=72, num_layers=1, cross_attention_dim=144, sample_size=8,
        caption_channels=32,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 8, 8), encoder_hidden_states=text(32), timestep=timestep())
    inputs |= dict(encoder_attention_mask=text_mask(), added_cond_kwargs=dict(resolution=None, aspect_ratio=None))
    return Case(model, inputs, dict(encoder_attention_mask=None))


_BUILDERS = [
    sd15,
    sdxl,
    sd3,
    flux,
    flux2,
    chroma,
    qwen_image,
    z_image,
    krea2,
    wan,
    hunyuan_video,
    ltx,
    cogvideox,
    pixart,
]
FAMILIES = {builder.__name__: builder for builder in _BUILDERS}


def build(family, device, dtype=torch.float16):
    torch.manual_seed(0)
    case = FAMILIES[family]()
    # With default weights attention is a small part of the output, and a wrong result could pass for rounding.
    for name, weight in case.model.named_parameters():
        if any(part in name for part in ("to_v.", "add_v_proj.", "to_out.")) and weight.ndim == 2:
            weight.data *= 3
    return case.to(device, dtype)


class CountTorchAttention(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.nn.functional.scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


def run_stock(run):
    """The result of `run()` on stock attention, and how many attention calls it made."""
    with CountTorchAttention() as counter:
        out = run()
    assert counter.calls > 0
    assert_stock_ran()
    return out, counter.calls


def run_in_lockstep(cases):
    """Each case on a thread of its own. They meet inside every attention layer, before its attention call."""
    meeting = Barrier(len(cases), timeout=120)

    def meet(*_):
        meeting.wait()

    for case in cases:
        for layer in case.model.modules():
            if hasattr(layer, "processor"):
                layer.to_q.register_forward_hook(meet)
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(Case.run, cases))


def relative_error(out, reference):
    return ((out.double() - reference.double()).norm() / reference.double().norm()).item()


def assert_served(calls, route=""):
    """Our kernels served exactly `calls` calls since the last check, all on `route`, and torch none."""
    report = clearattn.report(reset=True)
    assert not report.fallbacks, str(report)
    assert report.calls.total() == calls, str(report)
    assert all(name.startswith(route) for name in report.routes), str(report)


def assert_stock_ran():
    assert_served(0)
