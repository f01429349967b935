"""Conversion of Python objects in a run's settings, such as callbacks, to JSON values for comparing runs."""

import functools
import hashlib
import inspect
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import msgspec

MAX_DEPTH = 8  # Limits the recursion: a reused callback may refer to its Trainer, and so to everything.
_NAMED_PARAMETERS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def describe_value(value: Any, depth: int = 0) -> Any:
    """Convert `value` to JSON types. An object becomes its class name and its constructor arguments."""
    describe = functools.partial(describe_value, depth=depth + 1)
    if isinstance(value, Enum):
        return describe(value.value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth > MAX_DEPTH:
        return type(value).__qualname__
    if isinstance(value, msgspec.Struct):
        return describe(msgspec.structs.asdict(value))
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if isinstance(value, list | tuple | range):
        return list(map(describe, value))
    if inspect.isclass(value):
        return value.__qualname__
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        constants = [constant for constant in value.__code__.co_consts if not inspect.iscode(constant)]
        bytecode_hash = hashlib.sha256(value.__code__.co_code).hexdigest()[:8]
        closure_variables = inspect.getclosurevars(value).nonlocals
        return describe([value.__qualname__, bytecode_hash, constants, closure_variables])
    if not hasattr(value, "__dict__"):  # a date, a duration or a device
        # The default repr and that of a built-in method contain a memory address.
        has_stable_repr = type(value).__repr__ is not object.__repr__ and not inspect.isroutine(value)
        return repr(value) if has_stable_repr else getattr(value, "__qualname__", type(value).__qualname__)
    return {"class": type(value).__qualname__} | describe(get_constructor_arguments(value))


def get_constructor_arguments(instance: object) -> dict[str, Any]:
    """Return the attributes that are named like a constructor parameter, ignoring leading underscores.

    If a parameter has no such attribute, its value may be stored under another name, so all string, number
    and function attributes are returned too.
    """
    attributes = {name.lstrip("_"): value for name, value in vars(instance).items()}
    names = _collect_parameter_names(type(instance))
    if not names <= attributes.keys():
        names |= {
            name
            for name, value in attributes.items()
            if isinstance(value, str | int | float) or inspect.isfunction(value)
        }
    return {name: attributes[name] for name in sorted(names & attributes.keys())}


def _collect_parameter_names(cls: type) -> set[str]:
    """Return the named parameters of the `__init__` methods of `cls` and its bases, without `self`."""
    names: set[str] = set()
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            parameters = list(inspect.signature(constructor).parameters.values())[1:]
            names.update(parameter.name for parameter in parameters if parameter.kind in _NAMED_PARAMETERS)
    return names
