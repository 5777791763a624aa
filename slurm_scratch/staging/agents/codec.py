"""Turns arguments, results and errors into JSON's types, and back into the types that they had."""

import functools
import importlib
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from slurm_scratch.errors import ScratchError


def name_of(thing: type | Callable[..., object]) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def resolve(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


@functools.cache
def annotations(method: Callable[..., object]) -> dict[str, Any]:
    return typing.get_type_hints(method)


def encode(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_encode_class, str_keys=True)


def decode(kind: Any, value: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=lambda _, name: resolve(name), str_keys=True)


def _encode_class(value: object) -> str:
    if not isinstance(value, type):
        raise TypeError(f"a {type(value).__name__} cannot be sent to another node")
    return name_of(value)


def encode_error(error: ScratchError) -> dict[str, Any]:
    return {"kind": name_of(type(error)), "text": str(error), "attributes": encode(vars(error))}


def decode_error(fields: dict[str, Any]) -> ScratchError:
    return reworded(resolve(fields["kind"]), fields["text"], fields["attributes"])


def reworded(kind: type[ScratchError], text: str, attributes: dict[str, Any]) -> ScratchError:
    """Makes an error of any of our kinds without calling its constructor, whose arguments differ by kind."""
    error = kind.__new__(kind, text)
    vars(error).update(attributes)
    return error
