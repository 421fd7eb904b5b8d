"""Typed access to config.json."""

from collections.abc import Mapping
from typing import Any, TypeVar

from nybble._checks import integer, number, show

_Choice = TypeVar("_Choice", str, int)


class Config:
    """One object of config.json. A null counts as absent, and a setting with no default must be present.

    It remembers which keys have been read, so that a setting which no layer has honoured can be refused.
    """

    def __init__(self, values: object, name: str = "config") -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"{name} is {show(values)}, but must be a dict of settings")
        self._values = {key: value for key, value in values.items() if value is not None}
        self.declared = frozenset(values)
        self.name, self._read = name, set[str]()

    def with_defaults(self, **defaults: object) -> "Config":
        """For the keys that are not there at all, which a null is."""
        return self._with({key: value for key, value in defaults.items() if key not in self.declared})

    def overridden(self, other: "Config") -> "Config":
        return self._with(other._values)

    def _with(self, values: Mapping[str, object]) -> "Config":
        config = Config(dict.fromkeys(self.declared) | self._values | dict(values), self.name)
        config._read = self._read
        return config

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"{self.name} has no {key}, which the model needs")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, {}), f"{self.name}.{key}")

    def size(self, key: str, default: int | None = None, *, limit: int = 1 << 20) -> int:
        return integer(f"{self.name}.{key}", self.get(key, default), 1, limit)

    def vectors(self, key: str, default: int | None = None) -> int:
        """A head's size, which kernels take in pieces of 8."""
        if (size := self.size(key, default, limit=4096)) % 8:
            raise ValueError(f"{self.name}.{key} is {size}, but must be a multiple of 8")
        return size

    def positive(self, key: str, default: float | None = None, *, low: float = 0, limit: float = 1e30) -> float:
        """Here a null is refused. No tensor's shape would reveal that the default was the wrong guess."""
        value = self.get(key) if key in self else None if key in self.declared else self.get(key, default)
        return number(f"{self.name}.{key}", value, low, limit, above=True)

    def count(self, key: str, limit: int = 1 << 20) -> int:
        """A size that may be 0, as it is by default."""
        return integer(f"{self.name}.{key}", self.get(key, 0), 0, limit)

    def positives(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or len(values) != length:
            raise ValueError(f"{self.name}.{key} is {show(values)}, but must be a list of {length} numbers")
        return [number(f"{self.name}.{key}[{i}]", value, 0, 1e38, above=True) for i, value in enumerate(values)]

    def cap(self, key: str) -> float | None:
        """A soft cap, of which a null or a 0 means none."""
        return self.positive(key, low=1e-6, limit=1e3) if self.get(key, 0) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise TypeError(f"{self.name}.{key} is {show(value)}, but must be true or false")
        return value

    def choice(self, key: str, *supported: object) -> Any:
        """A setting of which only some values are implemented. The first is its default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise ValueError(f"{self.name}.{key} is {show(value)}, but nybble supports only {_listed(supported)}")
        return value

    def choices(self, key: str, default: list[_Choice], *supported: _Choice) -> list[_Choice]:
        """A list as long as `default`, of which every entry is supported."""
        values = self.get(key, default)
        if not isinstance(values, list | tuple) or len(values) != len(default):
            raise ValueError(f"{self.name}.{key} is {show(values)}, but must be a list of {len(default)} entries")
        for value in values:
            if value not in supported:
                raise ValueError(f"{self.name}.{key} has {show(value)}, but nybble supports only {_listed(supported)}")
        return list(values)

    def indices(self, key: str, count: int, first: int = 0) -> list[int]:
        """A list of numbers below `count`, by default empty."""
        values = self.get(key, [])
        if not isinstance(values, list | tuple):
            raise TypeError(f"{self.name}.{key} is {show(values)}, but must be a list of integers")
        return [integer(f"{self.name}.{key}[{i}]", value, first, count - 1) for i, value in enumerate(values)]

    def refuse(self, feature: str, *keys: str) -> None:
        """Raise if any of `keys` switches on a feature, and nothing has read it."""
        for key in keys:
            if key not in self._read and (value := self._values.get(key)):
                raise ValueError(f"{self.name}.{key} is {show(value)}, but nybble does not support {feature}")

    def refuse_unless(self, key: str, *supported: object) -> None:
        if key not in self._read:
            self.choice(key, *supported)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse_others(self, *known: str) -> None:
        """Raise for any key that has not been read, and is not `known` to be harmless."""
        for key, value in self._values.items():
            if key not in known and key not in self._read:
                raise ValueError(f"{self.name}.{key} is {show(value)}, but nybble does not support that option")

    def heads(self, many: str, few: str) -> tuple[int, int]:
        """Two head counts, of which the first shares the second evenly."""
        heads = self.size(many, limit=4096)
        shared = self.size(few, heads)
        if heads % shared:
            raise ValueError(f"{self.name}.{many} is {heads}, but must be a multiple of {few}, which is {shared}")
        return heads, shared


def _listed(values: tuple[object, ...]) -> str:
    return ", ".join(map(repr, values))
