"""Turns arguments and results into JSON's types, and back into the types that their annotations name."""

import binascii
import functools
import pkgutil
import types
import typing
import zlib
from collections.abc import Callable, Mapping
from typing import Any


def name_of(thing: type | Callable[..., object]) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


@functools.cache
def annotations(thing: type | Callable[..., object]) -> dict[str, Any]:
    return typing.get_type_hints(thing)


def _is_dataclass(kind: type) -> bool:
    """Importing dataclasses would add a tenth to the start of every agent."""
    return hasattr(kind, "__dataclass_fields__")


def encode(value: object) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return binascii.b2a_base64(zlib.compress(value, 1), newline=False).decode()
    if isinstance(value, type):
        return name_of(value)
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [encode(item) for item in value]
    kind: type = type(value)
    if _is_dataclass(kind):
        return {name: encode(getattr(value, name)) for name in annotations(kind)}
    raise TypeError(f"a {type(value).__name__} cannot be sent to another node")


def decode(kind: Any, value: Any) -> Any:
    """A union may have one member that needs decoding, beside None."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if value is None or origin is typing.Literal:
        return value
    if origin in (typing.Union, types.UnionType):
        return decode(next(member for member in arguments if member is not types.NoneType), value)
    if origin is type:
        return pkgutil.resolve_name(value)
    if origin is tuple and ... not in arguments:
        return tuple(decode(member, item) for member, item in zip(arguments, value, strict=True))
    if origin and issubclass(origin, Mapping):
        return {
            int(key) if arguments[0] is int else key: decode(arguments[1], item)
            for key, item in value.items()
        }
    if origin:
        collect = origin if origin in (tuple, set, frozenset) else list
        return collect(decode(arguments[0], item) for item in value)
    return _decode_class(kind, value)


def _decode_class(kind: Any, value: Any) -> Any:
    if kind in (bytes, bytearray):
        return kind(zlib.decompress(binascii.a2b_base64(value)))
    if hasattr(kind, "_fields"):
        return kind(*map(decode, annotations(kind).values(), value))
    if _is_dataclass(kind) or typing.is_typeddict(kind):
        members = annotations(kind)
        return kind(**{name: decode(members[name], item) for name, item in value.items()})
    return value
