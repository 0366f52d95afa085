"""Put diffusers models and pipelines on our kernels, and take them off again. diffusers is imported on first use."""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from torch import nn

from ..ops.precision import parse_precision
from ..ops.report import note_dense
from ..ops.sparse import GAINFUL_TOKENS
from .diffusers_tokens import is_known
from .sparsity import DENSE_BLOCKS, DENSE_FIRST_SHARE, Sparsity, parse_sparsity, unknown_model

Target = TypeVar("Target")

# Pipeline components that run once per picture: nothing to gain, and every later step would inherit their error.
_NOT_A_DENOISER = re.compile("vae|movq|vqgan|encoder|connector|tokenizer")


class _RecognisesRedirected(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or hasattr(type(instance), "_clearattn_stock_class")


class AttnProcessor(metaclass=_RecognisesRedirected):
    """For `model.set_attn_processor`: each layer keeps its processor's work, with attention on our kernels.

    The settings are those of `apply`.
    """

    def __init__(
        self,
        *,
        precision: str = "auto",
        density: float = 1.0,
        dense_first_share: float = DENSE_FIRST_SHARE,
        dense_blocks: str | int | Iterable[int] = DENSE_BLOCKS,
        min_tokens: int = GAINFUL_TOKENS,
        scheduler: Any = None,
    ) -> None:
        self.precision = parse_precision(precision)
        self.sparsity = parse_sparsity(density, dense_first_share, dense_blocks, min_tokens)
        self.scheduler = _parse_scheduler(scheduler)
        self._layer_numbers = itertools.count()
        _extend_set_processor()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "clearattn.AttnProcessor was assigned directly, which loses the layer's own processor; "
            "pass it to model.set_attn_processor() or layer.set_processor(), or use clearattn.apply(model)"
        )


def _parse_scheduler(scheduler: Any) -> Any:
    if scheduler is not None and not hasattr(scheduler, "set_timesteps"):
        raise TypeError(f"scheduler must be a diffusers scheduler or None; got {type(scheduler).__name__}")
    return scheduler


def _sparse_layers(roots: Iterable[nn.Module], sparsity: Sparsity) -> dict[nn.Module, set[nn.Module]]:
    """For each model at or under `roots` that will be sparse, the layers that may be."""
    from .diffusers_sparse import sparse_layers

    if sparsity.density == 1:
        return {}
    models = [module for root in roots for module in root.modules() if is_known(module)]
    if not models:
        note_dense(unknown_model(" or ".join(type(root).__name__ for root in roots)))
    return {model: sparse_layers(model, sparsity) for model in models}


def _is_sparse(processor: object) -> bool:
    return issubclass(type(processor), AttnProcessor) and processor.sparsity.density < 1  # type: ignore[attr-defined]


def _with_sparsity(set_attn_processor: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """A layer cannot tell its block, the step or its tokens' order, so sparse processors are set through the model."""
    from .diffusers_processor import redirected
    from .diffusers_sparse import follow

    @functools.wraps(set_attn_processor)
    def set_sparse_processor(self: Any, processor: Any) -> None:
        by_name = processor if isinstance(processor, dict) else dict.fromkeys(self.attn_processors, processor)
        sparse = {name: given for name, given in by_name.items() if _is_sparse(given)}
        if not sparse:
            return set_attn_processor(self, processor)
        first = next(iter(sparse.values()))
        if any((given.sparsity, given.scheduler) != (first.sparsity, first.scheduler) for given in sparse.values()):
            raise ValueError("processor: the sparse processors of one model must have the same sparse settings")
        models = _sparse_layers([self], first.sparsity)
        dense = {name: copy.copy(given) for name, given in sparse.items()}
        for twin in dense.values():
            twin.sparsity = twin.sparsity._replace(density=1.0)
        set_attn_processor(self, by_name | dense)
        for model, layers in models.items():
            follow(model, first.sparsity, first.scheduler)
            for name, given in sparse.items():
                if (layer := self.get_submodule(name.removesuffix(".processor"))) in layers:
                    label = layer.processor._clearattn_label
                    layer.processor = redirected(layer.processor, given.precision, label, may_be_sparse=True)

    return set_sparse_processor


@functools.cache
def _extend_set_processor() -> None:
    """Have diffusers' `set_processor` consult us. It behaves as before for layers and processors that are not ours.

    Only there can `AttnProcessor` learn which processor it replaces, and can `apply` outlast loaders that replace them.
    """
    from diffusers.models import attention_processor as host
    from diffusers.models.attention import AttentionMixin, AttentionModuleMixin

    from .diffusers_processor import redirected, stock

    # Other ways to compute what `AttnProcessor2_0` does, which a user who sets our processor means to replace.
    plain_without_sdpa = (host.AttnProcessor, host.SlicedAttnProcessor, host.XFormersAttnProcessor)

    def extended(set_processor: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        @functools.wraps(set_processor)
        def set_redirected_processor(self: Any, processor: Any) -> None:
            if _is_sparse(processor):
                raise ValueError("density needs the whole model: use model.set_attn_processor() or clearattn.apply()")
            settings = vars(self).get("_clearattn_settings")
            if issubclass(type(processor), AttnProcessor):
                present = self.processor if _has_processor(self) else None
                if present is None or (type(stock(present)) in plain_without_sdpa and self.scale_qk):
                    present = (getattr(self, "_default_processor_cls", None) or host.AttnProcessor2_0)()
                label = f"{type(self).__name__} {next(processor._layer_numbers)}"
                processor = redirected(present, processor.precision, label)
                vars(self).pop("_clearattn_settings", None)
            elif settings is not None:
                processor = redirected(processor, *settings)
            set_processor(self, processor)

        return set_redirected_processor

    for layer_class in (host.Attention, AttentionModuleMixin):
        layer_class.set_processor = extended(layer_class.set_processor)  # type: ignore[method-assign,assignment]
    AttentionMixin.set_attn_processor = _with_sparsity(AttentionMixin.set_attn_processor)  # type: ignore[method-assign,assignment]


def _has_processor(module: nn.Module) -> bool:
    # Not `hasattr`: compiled and PEFT wrappers forward attribute lookups to the module inside.
    return callable(vars(module).get("processor") or module._modules.get("processor"))


def _models(model_or_pipeline: object) -> dict[str, nn.Module]:
    if isinstance(model_or_pipeline, nn.Module):
        return {type(model_or_pipeline).__name__: model_or_pipeline}
    components = getattr(model_or_pipeline, "components", None)
    if not isinstance(components, dict):
        raise TypeError(
            f"model_or_pipeline must be a diffusers model or pipeline; got {type(model_or_pipeline).__name__}"
        )
    return {name: component for name, component in components.items() if isinstance(component, nn.Module)}


def _attention_layers(models: dict[str, nn.Module]) -> dict[str, Any]:
    modules = (pair for name, model in models.items() for pair in model.named_modules(prefix=name))
    return {label: module for label, module in modules if _has_processor(module)}


def apply(  # noqa: UP047
    model_or_pipeline: Target,
    *,
    precision: str = "auto",
    density: float = 1.0,
    dense_first_share: float = DENSE_FIRST_SHARE,
    dense_blocks: str | int | Iterable[int] = DENSE_BLOCKS,
    min_tokens: int = GAINFUL_TOKENS,
    scheduler: Any = None,
) -> Target:
    """Run a model's attention, or that of a pipeline's denoisers and ControlNets, on our kernels until `remove`.

    Applying again replaces the settings. Returns its argument.

    Args:
        density: below 1, self-attention is sparse and computes this share of the generated tokens' keys exactly.
        dense_first_share: the share of the steps, from the start and rounded up, that stays dense.
        dense_blocks: the blocks that stay dense, numbered from 0 in the order they run: numbers, or "0-2, 5, -1".
        min_tokens: attention over fewer generated tokens stays dense.
        scheduler: tells the step in a sampling loop of your own. A pipeline's is found by itself.
    """
    precision, scheduler = parse_precision(precision), _parse_scheduler(scheduler)
    sparsity = parse_sparsity(density, dense_first_share, dense_blocks, min_tokens)
    models = _models(model_or_pipeline)
    if not isinstance(model_or_pipeline, nn.Module):
        models = {name: model for name, model in models.items() if not _NOT_A_DENOISER.search(name)}
    layers = _attention_layers(models)
    if not layers:
        raise ValueError(
            f"model_or_pipeline ({type(model_or_pipeline).__name__}) has no layer with a diffusers attention "
            "processor; run it inside `with clearattn.patched():` instead"
        )
    from .diffusers_processor import redirected
    from .diffusers_sparse import follow

    # All are built before any is set, so that an error changes nothing.
    sparse_models = _sparse_layers(models.values(), sparsity)
    sparse = set().union(*sparse_models.values())
    settings = {label: (precision, label, layer in sparse) for label, layer in layers.items()}
    processors = {label: redirected(layer.processor, *settings[label]) for label, layer in layers.items()}
    _extend_set_processor()
    _unfollow(models.values())
    for model in sparse_models:
        follow(model, sparsity, scheduler)
    for label, layer in layers.items():
        layer.processor = processors[label]
        layer._clearattn_settings = settings[label]
    return model_or_pipeline


def _unfollow(roots: Iterable[nn.Module]) -> None:
    from .diffusers_sparse import unfollow

    for root in roots:
        root.apply(unfollow)


def remove(model_or_pipeline: Target) -> Target:  # noqa: UP047
    """Give a model, or every model of a pipeline, its stock attention back. Returns its argument."""
    from .diffusers_processor import stock

    models = _models(model_or_pipeline)
    _unfollow(models.values())
    for layer in _attention_layers(models).values():
        layer.processor = stock(layer.processor)
        vars(layer).pop("_clearattn_settings", None)
    return model_or_pipeline
