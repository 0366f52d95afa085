"""Put diffusers models and pipelines on our kernels, and take them off again. diffusers is imported on first use."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import nn

from ..ops.precision import parse_precision

Target = TypeVar("Target")

# Pipeline components that run once per picture: nothing to gain, and every later step would inherit their error.
_NOT_A_DENOISER = re.compile("vae|movq|vqgan|encoder|connector|tokenizer")


class _RecognisesRedirected(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or hasattr(type(instance), "_clearattn_stock_class")


class AttnProcessor(metaclass=_RecognisesRedirected):
    """For `model.set_attn_processor`: each layer keeps its processor's work, with attention on our kernels."""

    def __init__(self, *, precision: str = "auto") -> None:
        self.precision = parse_precision(precision)
        self._layer_numbers = itertools.count()
        _extend_set_processor()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "clearattn.AttnProcessor was assigned directly, which loses the layer's own processor; "
            "pass it to model.set_attn_processor() or layer.set_processor(), or use clearattn.apply(model)"
        )


@functools.cache
def _extend_set_processor() -> None:
    """Have diffusers' `set_processor` consult us. It behaves as before for layers and processors that are not ours.

    Only there can `AttnProcessor` learn which processor it replaces, and can `apply` outlast loaders that replace them.
    """
    from diffusers.models import attention_processor as host
    from diffusers.models.attention import AttentionModuleMixin

    from .diffusers_processor import redirected, stock

    # Other ways to compute what `AttnProcessor2_0` does, which a user who sets our processor means to replace.
    plain_without_sdpa = (host.AttnProcessor, host.SlicedAttnProcessor, host.XFormersAttnProcessor)

    def extended(set_processor: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        @functools.wraps(set_processor)
        def set_redirected_processor(self: Any, processor: Any) -> None:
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


def apply(model_or_pipeline: Target, *, precision: str = "auto") -> Target:  # noqa: UP047
    """Run a model's attention, or that of a pipeline's denoisers and ControlNets, on our kernels until `remove`.

    Applying again replaces the settings. Returns its argument.
    """
    precision = parse_precision(precision)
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

    # All are built before any is set, so that an error changes nothing.
    processors = {label: redirected(layer.processor, precision, label) for label, layer in layers.items()}
    _extend_set_processor()
    for label, layer in layers.items():
        layer.processor = processors[label]
        layer._clearattn_settings = (precision, label)
    return model_or_pipeline


def remove(model_or_pipeline: Target) -> Target:  # noqa: UP047
    """Give a model, or every model of a pipeline, its stock attention back. Returns its argument."""
    from .diffusers_processor import stock

    for layer in _attention_layers(_models(model_or_pipeline)).values():
        layer.processor = stock(layer.processor)
        vars(layer).pop("_clearattn_settings", None)
    return model_or_pipeline
