"""Makes a module stand in for one of TensorFlow's without importing TensorFlow until it is used."""

from __future__ import annotations

import importlib
from typing import Any, Callable


def stand_in(
    namespace: dict[str, Any], version: str, own: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The module's `__getattr__` and `__dir__`.

    Args:
        namespace: the module's globals.
        version: "v1" or "v2", the API that it mirrors. TensorFlow 1 has only the first.
        own: its other names that need TensorFlow, each with the module that defines it.
    """

    def load(module: str) -> Any:
        return importlib.import_module(f"safesummary.{module}")

    def sources() -> tuple[Any, Any]:
        which = "v1" if load("_tf").IS_V1 else version
        return load(f"_api.{which}"), getattr(load("_tf").compat, which).summary

    def names() -> list[str]:
        safe, stock = sources()
        mirrored = (name for name in dir(stock) if not name.startswith("_"))
        return sorted({*namespace.get("_OWN", ()), *own, *safe.__all__, *mirrored})

    def find(name: str) -> Any:
        if name == "__all__":
            return names()
        if name in own:
            namespace[name] = getattr(load(own[name]), name)
        elif name == "v1" and version == "v2":
            namespace[name] = load("v1")
        elif name.startswith("_") or name not in names():
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        else:
            safe, stock = sources()
            namespace[name] = getattr(safe if name in safe.__all__ else stock, name)
        return namespace[name]

    return find, names
