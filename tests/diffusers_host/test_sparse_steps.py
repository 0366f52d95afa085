"""Which calls `density` makes sparse, and which of their tokens it keeps exact."""

import copy
import pickle

import clearattn
import diffusers
import pytest
import torch
from clearattn.cli.model_steps import wan_step
from clearattn.ops import report
from clearattn.patches import diffusers_dispatch, sdpa, sparsity
from small_models import FAMILIES, Case, build, relative_error, run_in_lockstep, text, timestep
from test_apply import CountingProcessor

ALWAYS = dict(density=0.3, dense_first_share=0, min_tokens=0)


class Calls(list):
    """The keys of each call, and its conditioning if it is sparse."""

    def pattern(self):
        letters = "".join("d" if conditioning is None else "S" for _, conditioning in self)
        self.clear()
        return letters


@pytest.fixture
def calls(monkeypatch):
    """Zeros stand in for the kernels' result, so that no token learns of another."""
    seen = Calls()

    def spy(q, k, v, mask, *, layout="HND", conditioning=None, **_):
        seen.append((k if layout == "NHD" else k.transpose(1, 2), conditioning))
        return torch.zeros_like(q)

    for module in (diffusers_dispatch, sdpa, sparsity):
        monkeypatch.setattr(module, "attention", spy)
    monkeypatch.setattr(sparsity, "sparse_attention", spy)
    return seen


@pytest.fixture
def log(monkeypatch, caplog):
    monkeypatch.setattr(report, "_logged_reasons", set())
    return lambda: [record.message for record in caplog.records if record.name == "clearattn"]


def with_reference(family, device):
    """As the editing pipelines do: the last 4 of the 16 tokens are another picture's."""
    case = build(family, device)
    if family == "qwen_image":
        case.inputs["img_shapes"] = [[(1, 3, 4), (1, 2, 2)]] * 2
    else:
        case.inputs["position_ids" if family == "krea2" else "img_ids"][-4:, 0] = 1
    return case, (slice(None), slice(12))


def with_first_frame_given(family, device):
    case = build(family, device)
    if family == "hunyuan_video":
        config = case.model.config | {"image_condition_type": "token_replace", "_use_default_values": []}
        case.model = type(case.model).from_config(config).eval().to(device, torch.float16)
    else:
        case.inputs["timestep"] = case.inputs["timestep"][:, None] * (torch.arange(32, device=device) >= 16)
    return case, (slice(None), slice(16, None)) if family == "ltx" else (..., slice(1, None), slice(None), slice(None))


def plain(family, device):
    return build(family, device), ...


def mochi(_, device):
    model = diffusers.MochiTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=2, pooled_projection_dim=16, in_channels=4,
        text_embed_dim=32, time_embed_dim=8,
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 2, 4, 4), encoder_hidden_states=text(32), timestep=timestep())
    return Case(model, inputs | dict(encoder_attention_mask=torch.ones(2, 9, dtype=torch.bool))).to(device), ...


def hunyuan_image(_, device):
    model = diffusers.HunyuanImageTransformer2DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=32, num_layers=1, num_single_layers=1,
        num_refiner_layers=1, text_embed_dim=32, rope_axes_dim=(16, 16),
    )  # fmt: skip
    inputs = dict(hidden_states=torch.randn(2, 4, 4, 4), encoder_hidden_states=text(32), timestep=timestep())
    return Case(model, inputs | dict(encoder_attention_mask=torch.ones(2, 9, dtype=torch.bool))).to(device), ...


LAYOUTS = [(plain, family) for family in FAMILIES] + [(mochi, ""), (hunyuan_image, "")]
LAYOUTS += [(with_reference, family) for family in ("flux", "flux2", "krea2", "qwen_image")]
LAYOUTS += [(with_first_frame_given, family) for family in ("wan", "ltx", "hunyuan_video")]


@pytest.mark.parametrize(("make", "family"), LAYOUTS)
def test_all_but_the_tokens_whose_keys_move_with_the_noise_are_conditioning(make, family, device, calls):
    case, generated = make(family, device)
    clearattn.apply(case.model, **ALWAYS, dense_blocks=[])
    case.run()
    before = list(calls)
    calls.clear()
    latents = next(iter(case.inputs.values()))
    for latent in latents if isinstance(latents, list) else [latents]:
        latent[generated].normal_()
    case.run()

    sparse = [(old, new, spans) for (old, spans), (new, _) in zip(before, calls, strict=True) if spans is not None]
    assert sparse
    for old, new, spans in sparse:
        is_generated = (old != new)[0].flatten(1).any(1)
        is_conditioning = torch.zeros_like(is_generated)
        for span in spans:
            is_conditioning[span] = True
        assert is_generated.any() and torch.equal(is_conditioning, ~is_generated)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("wan", {}, "ddSd"),
        ("wan", {"dense_blocks": ""}, "SdSd"),
        ("wan", {"dense_blocks": " -1, "}, "Sddd"),
        ("wan", {"min_tokens": 32}, "ddSd"),
        ("wan", {"min_tokens": 33}, "dddd"),
        ("wan", {"density": 1}, "dddd"),
        ("flux", {}, "dS"),
        ("flux", {"dense_blocks": 1}, "Sd"),
        ("flux", {"min_tokens": 17}, "dd"),  # the text does not count
        ("hunyuan_video", {"dense_blocks": ()}, "dSS"),  # after the text refiner
        ("sd15", {"dense_blocks": [-1]}, "Sddd"),
    ],
)
@pytest.mark.parametrize("way", ["apply", "processor"])
def test_which_calls_are_sparse(family, settings, expected, way, device, calls):
    case = build(family, device)
    if way == "apply":
        clearattn.apply(case.model, **ALWAYS | settings)
    else:
        case.model.set_attn_processor(clearattn.AttnProcessor(**ALWAYS | settings))
    case.run()
    assert calls.pattern() == expected


def test_cross_attention_stays_dense_where_the_text_is_as_long_as_the_latent(device, calls):
    case = build("wan", device)
    clearattn.apply(case.model, **ALWAYS, dense_blocks="")
    case.run(encoder_hidden_states=torch.randn(2, 32, 32).to(device, torch.float16))
    assert calls.pattern() == "SdSd"


def wan_pipeline(device):
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=5),
        transformer=build("wan", device).model,
        transformer_2=build("wan", device).model,
        boundary_ratio=0.8,
    ).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, steps):
    prompt = text(32)[:1].to(pipe.device)
    inputs = dict(prompt_embeds=prompt, negative_prompt_embeds=prompt, height=32, width=32, num_frames=5)
    return pipe(**inputs, num_inference_steps=steps, output_type="latent").frames


def steps_of(dense, sparse):
    """Each has two calls of the model, for guidance."""
    return "dddd" * 2 * dense + "ddSd" * 2 * sparse


def test_the_first_fifth_of_each_run_stays_dense_over_both_denoisers_and_any_scheduler(device, calls):
    pipe = clearattn.apply(wan_pipeline(device), density=0.2, min_tokens=0)
    generate(pipe, 10)
    assert calls.pattern() == steps_of(2, 8)
    pipe.scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    generate(pipe, 4)
    assert calls.pattern() == steps_of(1, 3)


def test_processors_find_the_step_of_the_pipeline_that_runs_them(device, calls):
    pipe = wan_pipeline(device)
    for model in (pipe.transformer, pipe.transformer_2):
        processor = clearattn.AttnProcessor(density=0.2, dense_first_share=0.5, min_tokens=0)
        model.set_attn_processor(dict.fromkeys(model.attn_processors, processor))
    generate(pipe, 4)
    assert calls.pattern() == steps_of(2, 2)


@pytest.mark.parametrize(
    ("scheduler", "skipped", "expected"),
    [
        ("DDIMScheduler", 0, "ddSSSSSSSS"),
        ("EulerDiscreteScheduler", 0, "ddSSSSSSSS"),
        ("EulerDiscreteScheduler", 5, "dSSSS"),
    ],
)
def test_a_users_own_loop_names_its_scheduler(scheduler, skipped, expected, device, calls):
    case, scheduler = build("sd15", device), getattr(diffusers, scheduler)()
    clearattn.apply(case.model, density=0.2, min_tokens=0, scheduler=scheduler)
    scheduler.set_timesteps(10)
    if skipped:  # as image-to-image does
        scheduler.set_begin_index(skipped)
    for t in scheduler.timesteps[skipped:]:
        sample = scheduler.scale_model_input(case.inputs["sample"], t)
        scheduler.step(case.run(timestep=t.to(device)).cpu().float(), t, sample.cpu().float())
    assert calls.pattern()[2::4] == expected


def test_with_no_step_to_go_by_or_gradients_on_or_an_unknown_model_it_stays_dense_and_says_why(device, calls, log):
    case = build("flux", device)
    clearattn.apply(case.model, density=0.2, min_tokens=0)
    case.run()
    clearattn.apply(case.model, **ALWAYS).train()
    case.run()
    case.model.eval().__class__ = type("Rearranged", (type(case.model),), {})
    clearattn.apply(case.model, **ALWAYS)
    case.run()
    assert calls.pattern() == "dd" * 3
    for line, cause in zip(log(), ("scheduler=", "no_grad", "where Rearranged keeps"), strict=True):
        assert cause in line


def test_it_outlasts_new_processors_and_copies_but_not_apply_or_remove(device, calls):
    case = build("sd15", device)
    clearattn.apply(case.model, **ALWAYS)
    case.model.set_attn_processor(CountingProcessor())
    twins = [copy.deepcopy(case.model), pickle.loads(pickle.dumps(case.model))]
    case.run()
    assert calls.pattern() == "ddSd"
    clearattn.apply(case.model)
    case.run()
    assert calls.pattern() == "dddd"
    for twin in twins:
        case.run(twin)
        assert calls.pattern() == "ddSd"
        clearattn.remove(twin)
    assert not any(model._forward_pre_hooks or model._forward_hooks for model in (case.model, *twins))


def test_a_sparse_model_on_one_thread_leaves_the_others_dense_steps_dense(device, calls):
    cases = [build("flux", device), build("flux", device)]
    clearattn.apply(cases[0].model, **ALWAYS)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    clearattn.apply(cases[1].model, **ALWAYS | {"dense_first_share": 0.2}, scheduler=scheduler)
    run_in_lockstep(cases)
    assert sorted(calls.pattern()) == sorted("dS" + "dd")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"density": 0}, "density"),
        ({"density": 20}, "density"),
        ({"density": "0.2"}, "density"),
        ({"dense_first_share": 20}, "dense_first_share"),
        ({"dense_first_share": float("nan")}, "dense_first_share"),
        ({"dense_blocks": "first"}, "dense_blocks: cannot read"),
        ({"dense_blocks": [0.5]}, "dense_blocks must be"),
        ({"dense_blocks": 2}, "dense_blocks: there is no block 2"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"min_tokens": 1e4}, "min_tokens"),
        ({"scheduler": "euler"}, "scheduler"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(settings, message, device):
    model = build("flux", device).model
    processors = model.attn_processors
    with pytest.raises((TypeError, ValueError), match=message):
        clearattn.apply(model, **ALWAYS | settings)
    with pytest.raises((TypeError, ValueError), match=message):
        model.set_attn_processor(clearattn.AttnProcessor(**ALWAYS | settings))
    assert model.attn_processors == processors and not model._forward_pre_hooks


def test_sparse_processors_need_the_whole_model_and_one_set_of_settings(device):
    model = build("flux", device).model
    with pytest.raises(ValueError, match="whole model"):
        model.transformer_blocks[0].attn.set_processor(clearattn.AttnProcessor(density=0.2))
    processors = [clearattn.AttnProcessor(density=density) for density in (0.2, 0.3)]
    with pytest.raises(ValueError, match="same sparse settings"):
        model.set_attn_processor(dict(zip(model.attn_processors, processors, strict=True)))


def sparse_calls():
    ran = clearattn.report(reset=True)
    assert not ran.fallbacks
    return sum(count for route, count in ran.routes.items() if route.startswith("sparse"))


def test_the_kernels_come_near_stock_attention_and_the_report_shows_the_density(device):
    case = build("wan", device)
    # Smooth, as latents are; 576 tokens.
    latent = torch.nn.functional.interpolate(torch.randn(1, 4, 1, 3, 3), (1, 48, 48), mode="trilinear")
    case.inputs = {name: x[:1] for name, x in case.inputs.items()} | {"hidden_states": latent.to(device, torch.float16)}
    stock = case.run()
    clearattn.apply(case.model, **ALWAYS)
    error, density = relative_error(case.run(), stock), clearattn.report().density
    print(f"\n{error:.4f} from stock, at density {density:.2f}")
    assert sparse_calls() == 1 and 0.3 <= density < 1
    assert 0 < error < 0.03


@pytest.mark.parametrize("how", ["wrapped", "in place", "blocks"])
def test_compiled_models_follow_the_step_without_a_graph_break(how, device):
    torch.compiler.reset()
    case, scheduler = build("flux", device), diffusers.FlowMatchEulerDiscreteScheduler()
    case.inputs = {name: x if name.endswith("ids") else x[:1] for name, x in case.inputs.items()}
    stock = case.run()
    model = clearattn.apply(case.model, precision="exact", density=0.3, min_tokens=0, scheduler=scheduler)
    options = dict(fullgraph=True, backend="aot_eager")
    if how == "wrapped":
        model = torch.compile(model, **options)
    else:
        (model.compile if how == "in place" else model.compile_repeated_blocks)(**options)
    scheduler.set_timesteps(3)
    counts = []
    with torch._dynamo.config.patch(recompile_limit=2):
        for t in scheduler.timesteps:
            assert relative_error(case.run(model), stock) < 0.01
            scheduler.step(torch.zeros(1), t, torch.zeros(1))
            counts.append(sparse_calls())
    assert counts == [0, 1, 1]


@pytest.mark.gpu
def test_full_width_wan_blocks_are_sparse_at_the_density_asked_for(device):
    step = wan_step(device, blocks=2)
    stock = step()
    clearattn.apply(step.model, density=0.2, dense_first_share=0, dense_blocks="")
    error, ran = relative_error(step(), stock), clearattn.report()
    print(f"\n{step.name}: {error:.4f} from stock\n{ran}")
    assert sum(count for route, count in ran.routes.items() if route.startswith("sparse")) == 2
    assert 0.19 < ran.density < 0.25 and error < 0.1
