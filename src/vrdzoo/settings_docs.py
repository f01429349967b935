"""Showing the fields of a Settings class in the signature and the docstring of the class that takes them."""

import inspect
import re
from contextlib import suppress

import msgspec

_FIELD_COMMENT = re.compile(r"^ +(\w+):.*?  # (.*)$", re.MULTILINE)


class ClassSignature:
    """A `__signature__` for one class: its subclasses and its callable instances have others."""

    def __init__(self, owner: type, signature: inspect.Signature) -> None:
        self.owner = owner
        self.signature = signature

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        return self.signature if instance is None and owner is self.owner else None


def read_field_comments(settings_class: type[msgspec.Struct]) -> dict[str, str]:
    """Return the comment after each field. A field that a subclass redefines without one keeps its own."""
    comments: dict[str, str] = {}
    for parent in reversed(settings_class.__mro__):
        with suppress(OSError, TypeError):  # no source file
            comments |= dict(_FIELD_COMMENT.findall(inspect.getsource(parent)))
    return comments


def document_settings(
    owner: type, parameters: list[inspect.Parameter], settings_class: type[msgspec.Struct]
) -> None:
    """Make `help(owner)` and `inspect.signature(owner)` show `parameters`, and then every setting."""
    parameter_names = {parameter.name for parameter in parameters}
    fields = [field for field in msgspec.structs.fields(settings_class) if field.name not in parameter_names]
    defaults = {field.name: _get_default(field) for field in fields}
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    ]
    signature = inspect.Signature([*parameters, *keywords])
    owner.__signature__ = ClassSignature(owner, signature)  # type: ignore[attr-defined]
    comments = read_field_comments(settings_class)
    lines = [
        f"    {name}={value!r}: {comments.get(name, '')}".rstrip(": ") for name, value in defaults.items()
    ]
    owner.__doc__ = "\n".join([inspect.cleandoc(owner.__doc__ or ""), "", "Settings:", *lines]).lstrip()


def _get_default(field: msgspec.structs.FieldInfo) -> object:
    if field.required:
        return inspect.Parameter.empty
    return field.default_factory() if field.default is msgspec.NODEFAULT else field.default
