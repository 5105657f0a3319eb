"""Makes a module stand in for one of TensorFlow's without importing TensorFlow until it is used."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any, Callable

from .._core import versions


def stand_in(
    namespace: dict[str, Any], version: str, own: dict[str, str], within: str | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The module's `__getattr__` and `__dir__`.

    Args:
        namespace: the module's globals.
        version: "v1" or "v2", the API that it mirrors. TensorFlow 1 has only the first.
        own: its other names that are imported on first use, each with the module that defines it.
        within: the part of that API that it mirrors, if not the whole.
    """

    def load(module: str) -> ModuleType:
        return importlib.import_module(f"safesummary.{module}")

    @functools.lru_cache(maxsize=None)
    def sources() -> tuple[ModuleType, ModuleType]:
        """Our module for that API, and TensorFlow's."""
        tf = versions.import_tensorflow()
        versions.check(tf.__version__)
        numbers = versions.parse(tf.__version__)
        which = "v1" if numbers < (2,) and not within else version
        stock = getattr(tf.compat, which).summary
        stock = getattr(stock, within) if within else stock
        if numbers < (2, 10) and which == "v2":
            return stock, stock
        try:
            return load(f"_api.{which}"), stock
        except (AttributeError, ImportError) as error:
            versions.say_unusable(tf.__version__, error)
            return stock, stock

    def names() -> list[str]:
        safe, stock = sources()
        public = (name for name in (*namespace, *dir(stock)) if not name.startswith("_"))
        return sorted({*own, *public, *(() if within else getattr(safe, "__all__", ()))})

    def find(name: str) -> Any:
        if name == "__all__":
            return names()
        if name in own:
            namespace[name] = getattr(load(own[name]), name)
        elif name in ("v1", "experimental") and version == "v2" and not within:
            namespace[name] = load(name)
        elif name.startswith("_") or name not in names():
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        else:
            safe, stock = sources()
            is_ours = name in getattr(safe, "__all__", ()) or (within and hasattr(safe, name))
            namespace[name] = getattr(safe if is_ours else stock, name)
        return namespace[name]

    return find, names
