"""Stand-ins for typing, collections, contextlib and json, whose imports would double a hook's time."""

import _json

TYPE_CHECKING = False
__all__ = [
    "TYPE_CHECKING",
    "Any",
    "Callable",
    "Iterator",
    "Mapping",
    "NamedTuple",
    "dumps",
    "loads",
    "suppress",
]

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from contextlib import suppress
    from json import dumps, loads
    from typing import Any, NamedTuple
else:
    from _collections_abc import Callable, Iterator, Mapping  # `os` has loaded this.

    Any = object

    class suppress:
        def __init__(self, *kinds):
            self._kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, *_):
            return kind is not None and issubclass(kind, self._kinds)

    class NamedTuple(tuple):
        def __init_subclass__(cls):
            cls._fields = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(lambda self, index=index: self[index]))

        def __new__(cls, *values, **named):
            if named or len(values) != len(cls._fields):
                rest, given = cls._fields[len(values) :], cls._field_defaults | named
                if len(values) > len(cls._fields) or not named.keys() <= set(rest) <= given.keys():
                    raise TypeError(f"{cls.__name__} takes {', '.join(cls._fields)}")
                values += tuple(given[name] for name in rest)
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, **changes):
            return type(self)(**self._asdict() | changes)

    class _Decoding:
        """The options that json gives its own scanner."""

        strict, object_hook, object_pairs_hook = True, None, None
        parse_int, parse_float, parse_constant = int, float, float

    def loads(text):
        with suppress(Exception):
            value, end = _json.make_scanner(_Decoding)(text, 0)
            if not text[end:].strip(" \n"):
                return value
        import json  # It decides about any text that the scanner did not take whole.

        return json.loads(text)

    def dumps(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(dumps, value)) + "]"
        if isinstance(value, str):
            return _json.encode_basestring_ascii(value)
        return "null" if value is None else repr(value).lower()
