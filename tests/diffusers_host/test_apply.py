"""What `apply`, `remove` and `AttnProcessor` reach, what they leave alone, and what they refuse."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import clearattn
import diffusers
import pytest
import torch
from diffusers.models import attention_processor
from diffusers.models.transformers import transformer_flux
from small_models import UNET, assert_served, assert_stock_ran, build, relative_error, run_in_lockstep, run_stock, text


def redirected_layers(model):
    processors = [layer.processor for layer in model.modules() if hasattr(layer, "processor")]
    assert processors
    return {isinstance(processor, clearattn.AttnProcessor) for processor in processors}


def test_pipeline_covers_unet_and_controlnets_but_not_the_vae(device):
    unet = build("sd15", device).model
    controlnets = [diffusers.ControlNetModel(**UNET, conditioning_embedding_out_channels=(8,)) for _ in range(2)]
    pipe = diffusers.StableDiffusionControlNetPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=None,
        tokenizer=None,
        unet=unet,
        controlnet=controlnets,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).to(device, torch.float16)
    inputs = dict(prompt_embeds=text(32)[:1].to(device), image=[torch.rand(1, 3, 8, 8)] * 2, guidance_scale=1)

    def generate():
        return pipe(**inputs, num_inference_steps=1, output_type="latent", generator=torch.manual_seed(0)).images

    stock, calls = run_stock(generate)
    assert clearattn.apply(pipe, precision="exact") is pipe
    assert relative_error(generate(), stock) < 0.005
    assert_served(calls, "exact")
    assert redirected_layers(pipe.vae) == {False}

    assert clearattn.remove(pipe) is pipe
    assert torch.equal(generate(), stock)
    assert_stock_ran()


def test_pipeline_covers_both_of_wan_22s_denoisers(device):
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=build("wan", device).model,
        transformer_2=build("wan", device).model,
        boundary_ratio=0.5,
    ).to(device)
    inputs = dict(prompt_embeds=text(32)[:1].to(device), guidance_scale=1, height=32, width=32, num_frames=5)
    steps = []
    for name in ("transformer", "transformer_2"):
        pipe.components[name].register_forward_hook(lambda *_, name=name: steps.append(name))

    def generate():
        return pipe(**inputs, num_inference_steps=2, output_type="latent", generator=torch.manual_seed(0)).frames

    stock, calls = run_stock(generate)
    assert steps == ["transformer", "transformer_2"]
    clearattn.apply(pipe, precision="exact")
    assert relative_error(generate(), stock) < 0.005
    assert_served(calls, "exact")


def test_applying_twice_replaces_the_settings_and_one_remove_undoes_both(device):
    case = build("flux", device)
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model, precision="int8")
    clearattn.apply(case.model, precision=" Exact ")
    case.run()
    assert_served(calls, "exact")
    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)
    assert_stock_ran()


def test_one_block_can_have_a_precision_of_its_own(device):
    case = build("flux", device)
    clearattn.apply(case.model, precision="int8")
    clearattn.apply(case.model.transformer_blocks[0], precision="exact")
    case.run()
    assert sorted(route.split()[0] for route in clearattn.report().routes.elements()) == ["exact", "int8"]


@pytest.mark.parametrize("family", ["sd15", "flux"])
def test_other_models_stay_stock_even_on_another_thread_in_mid_call(family, device):
    ours, other = build(family, device), build(family, device)
    stock, calls = run_stock(other.run)
    host_functions = (torch.nn.functional.scaled_dot_product_attention, transformer_flux.dispatch_attention_fn)
    clearattn.apply(ours.model, precision="exact")
    results = []

    def run_the_other(*_):
        with ThreadPoolExecutor(1) as pool:
            results.extend([pool.submit(other.run).result(), other.run()])

    next(layer for layer in ours.model.modules() if hasattr(layer, "to_q")).to_q.register_forward_hook(run_the_other)
    ours.run()
    assert len(results) == 2 and all(torch.equal(result, stock) for result in results)
    assert_served(calls, "exact")
    assert host_functions == (torch.nn.functional.scaled_dot_product_attention, transformer_flux.dispatch_attention_fn)


def test_two_threads_with_differently_patched_models_take_turns_undisturbed(device):
    cases = [build("flux", device), build("flux", device)]
    for case, precision in zip(cases, ("exact", "int8"), strict=True):
        clearattn.apply(case.model, precision=precision)
    alone = [case.run() for case in cases]
    clearattn.report(reset=True)
    together = run_in_lockstep(cases)
    assert not torch.equal(*alone) and all(map(torch.equal, together, alone))
    assert sorted(route.split()[0] for route in clearattn.report().routes.elements()) == ["exact"] * 2 + ["int8"] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_our_kernels_and_is_independent(clone, device):
    case = build("wan", device)
    _, calls = run_stock(case.run)
    twin = clone(clearattn.apply(case.model, precision="exact"))
    expected = case.run()
    clearattn.remove(case.model)
    assert torch.equal(case.run(twin), expected)
    assert_served(2 * calls, "exact")


class CountingProcessor(attention_processor.AttnProcessor2_0):
    calls = 0

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, gain=1.0):
        self.calls += 1
        return gain * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


def test_a_users_processor_keeps_its_arguments_and_state(device):
    case = build("sd15", device)
    processor = CountingProcessor()
    case.model.set_attn_processor(processor)
    case.inputs["cross_attention_kwargs"] = {"gain": 0.25}
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model, precision="exact")
    assert relative_error(case.run(), stock) < 0.005
    assert_served(calls, "exact")
    assert processor.calls == 2 * calls


def test_a_processor_without_sdpa_is_left_to_work_and_reported(device):
    case = build("sd15", device)
    case.model.set_attention_slice(1)
    stock = case.run()
    clearattn.apply(case.model)
    assert torch.equal(case.run(), stock)
    report = clearattn.report()
    assert not report.calls
    assert list(report.fallbacks) == ["SlicedAttnProcessor does not call scaled_dot_product_attention"]


def test_attn_processor_replaces_slicing_and_is_replaced_like_any_processor(device):
    case = build("sd15", device)
    stock, calls = run_stock(case.run)
    case.model.set_attention_slice(1)
    case.model.set_attn_processor({name: clearattn.AttnProcessor() for name in case.model.attn_processors})
    assert redirected_layers(case.model) == {True}
    case.run()
    assert_served(calls)

    case.model.set_attn_processor(attention_processor.AttnProcessor2_0())
    assert torch.equal(case.run(), stock)
    assert_stock_ran()


def test_attn_processor_can_be_given_to_a_new_layer(device):
    layer = attention_processor.Attention(32, heads=1, processor=clearattn.AttnProcessor()).to(device, torch.float16)
    with torch.no_grad():
        layer(torch.randn(1, 5, 32).to(device, torch.float16))
    assert_served(1)


def test_the_report_names_the_layer_that_first_received_a_nan(device):
    case = build("wan", device)
    clearattn.apply(case.model, precision="exact")
    case.model.blocks[1].attn1.to_q.weight.data[0, 0] = torch.nan
    case.run()
    assert clearattn.report().first_nan_layer == "WanTransformer3DModel.blocks.1.attn1"


def test_bad_input_is_refused_and_changes_nothing(device):
    model = build("sd15", device).model
    with pytest.raises(ValueError, match="precision"):
        clearattn.apply(model, precision="int4")
    with pytest.raises(ValueError, match="precision"):
        clearattn.AttnProcessor(precision=8)
    with pytest.raises(TypeError, match=r"model_or_pipeline.*str"):
        clearattn.apply("stabilityai/sdxl-turbo")
    with pytest.raises(ValueError, match="patched"):
        clearattn.apply(torch.nn.Linear(2, 2))

    last_layer = model.mid_block.attentions[0].transformer_blocks[0].attn2
    last_layer.processor = lambda *args, **kwargs: None
    with pytest.raises(TypeError, match=r"mid_block.*attn2"):
        clearattn.apply(model)
    assert redirected_layers(model) == {False}


def test_assigning_attn_processor_directly_says_what_to_do():
    layer = attention_processor.Attention(8)
    layer.processor = clearattn.AttnProcessor()
    with pytest.raises(TypeError, match="set_attn_processor"):
        layer(torch.zeros(1, 2, 8))
    with pytest.raises(TypeError, match="set_attn_processor"):
        clearattn.apply(layer)(torch.zeros(1, 2, 8))
