"""Turn any diffusers attention processor into one that does the same work, with its attention on our kernels.

The result is an instance of a subclass that shares the original's attributes. So diffusers still finds the signature
by which it filters arguments, the IP-Adapter weights, and the class it tests for.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry

from ..ops.report import record_fallback
from .diffusers_dispatch import serve_dispatch
from .rebind import names_reached, rebind
from .sdpa import RedirectMode, running, serve_sdpa

_ATTENTION_NAMES = {"dispatch_attention_fn", "scaled_dot_product_attention"}


def _can_rebind(stock_class: type) -> bool:
    """Whether every attention call of this class goes through the names that `_rebound_call` replaces."""
    call = stock_class.__call__
    # Other people's processors may keep state in their globals, which a copy would not share.
    if not (stock_class.__module__.startswith("diffusers.") and inspect.isfunction(call)):
        return False
    members = inspect.getmembers(stock_class, inspect.isfunction)
    attending = [method for _, method in members if names_reached(method) & _ATTENTION_NAMES]
    names = names_reached(call)
    return attending == [call] and ("scaled_dot_product_attention" not in names or "functional" not in names)


def _rebound_call(stock_class: type, precision: str, may_be_sparse: bool) -> Callable[..., Any]:
    """The class's own `__call__`, seeing our attention under its usual names. Other torch calls cost nothing extra."""
    functional = SimpleNamespace(**vars(torch.nn.functional))
    functional.scaled_dot_product_attention = functools.partial(serve_sdpa, precision, may_be_sparse)
    names = {"F": functional, "dispatch_attention_fn": functools.partial(serve_dispatch, precision, may_be_sparse)}
    stock_call: Any = stock_class.__call__
    rebound = rebind(stock_call, names)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            running.label = getattr(self, "_clearattn_label", "")
        return rebound(self, *args, **kwargs)

    return call


def _watched_call(stock_class: type, precision: str, may_be_sparse: bool) -> Callable[..., Any]:
    """The class's own `__call__` inside a function mode, which finds attention anywhere but slows every torch call."""
    stock_call = stock_class.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_eager = not torch.compiler.is_compiling()
        mode = RedirectMode(precision, getattr(self, "_clearattn_label", "") if is_eager else "", may_be_sparse)
        with mode:
            out = stock_call(self, *args, **kwargs)
        if is_eager and not mode.saw_attention:
            record_fallback(f"{stock_class.__name__} does not call scaled_dot_product_attention")
        return out

    return call


@functools.cache
def _redirected_class(stock_class: type, precision: str, may_be_sparse: bool) -> type:
    call: Any = (_rebound_call if _can_rebind(stock_class) else _watched_call)(stock_class, precision, may_be_sparse)
    # For `inspect.signature`. A stored `__signature__` would do too, but torch.compile cannot always read one.
    call.__wrapped__ = stock_class.__call__

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return redirected, (stock(self), precision, getattr(self, "_clearattn_label", ""), may_be_sparse)

    # The settings live on the class because diffusers rebuilds processors as `type(processor)()`.
    members = {"__call__": call, "__reduce_ex__": reduce, "__slots__": ("_clearattn_label",)}
    subclass = type(f"Clear{stock_class.__name__}", (stock_class,), members | {"_clearattn_stock_class": stock_class})
    # Layer-skip guidance looks processors up by their exact class, and knows only some.
    with contextlib.suppress(ValueError):
        AttentionProcessorRegistry.register(subclass, AttentionProcessorRegistry.get(stock_class))
    return subclass


def _recast(processor: object, new_class: type) -> Any:
    twin: Any = object.__new__(new_class)
    object.__setattr__(twin, "__dict__", processor.__dict__)
    return twin


def is_redirected(processor: object) -> bool:
    return "_clearattn_stock_class" in vars(type(processor))


def stock(processor: Any) -> Any:
    """`processor` with its own attention again."""
    return _recast(processor, processor._clearattn_stock_class) if is_redirected(processor) else processor


def redirected(processor: Any, precision: str, label: str, may_be_sparse: bool = False) -> Any:
    """`processor` with its attention on our kernels; `label` names its layer in the report."""
    processor = stock(processor)
    if inspect.isroutine(processor) or not hasattr(processor, "__dict__"):
        raise TypeError(f"the processor of {label} must be an instance of an ordinary class; got {processor!r}")
    stock_class: type = type(processor)
    twin = _recast(processor, _redirected_class(stock_class, precision, may_be_sparse))
    twin._clearattn_label = label
    return twin
