"""Copy a function so that it sees other values for a few global names, leaving the original as it is."""

from collections.abc import Mapping
from types import CodeType, FunctionType


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def names_reached(function: FunctionType) -> set[str]:
    """The global and attribute names that `function` uses, itself or through its module's other functions."""
    names: set[str] = set()
    pending = [function]
    while pending:
        new_names = _names_in(pending.pop().__code__) - names
        names |= new_names
        pending += _helpers(function, new_names).values()
    return names


def _helpers(function: FunctionType, names: set[str]) -> dict[str, FunctionType]:
    module = function.__globals__
    candidates = {name: module.get(name) for name in names}
    return {name: f for name, f in candidates.items() if isinstance(f, FunctionType) and f.__globals__ is module}


def rebind(function: FunctionType, replacements: Mapping[str, object]) -> FunctionType:
    """A copy of `function` that sees `replacements` among its globals, as do the helpers it calls in its module."""
    # Given a `__name__`, torch.compile would look the globals up in that module and miss the replacements.
    namespace = {name: value for name, value in function.__globals__.items() if name != "__name__"}

    def copy(original: FunctionType) -> FunctionType:
        # torch.compile caches by code object, so the copy needs its own.
        clone = FunctionType(original.__code__.replace(), namespace, None, original.__defaults__, original.__closure__)
        clone.__kwdefaults__ = original.__kwdefaults__
        clone.__module__ = original.__module__
        return clone

    namespace |= {name: copy(helper) for name, helper in _helpers(function, names_reached(function)).items()}
    namespace |= replacements
    return copy(function)
