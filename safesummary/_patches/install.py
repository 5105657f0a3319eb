"""`install()` and `uninstall()`: applies the routes as their packages are imported."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from typing import Any, Callable

from .._core import ledger, options, versions
from . import patch, watch_routes
from .routes import ROUTES, Route

_lock = threading.RLock()
_installed = False
_undo: dict[Route, patch.Undo] = {}


class Installation:
    """As a context manager, leaves the patches and options as `install()` found them."""

    def __init__(self) -> None:
        self._was_installed = _installed
        self._options = options.current()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exc_info: object) -> None:
        options.configure(**vars(self._options))
        if not self._was_installed:
            uninstall()

    def uninstall(self) -> None:
        uninstall()


@options.takes(options.Options)
def install(**changes: Any) -> Installation:
    """Makes TensorFlow's own summary functions safe, now or when TensorFlow is imported.

    Calling it again only changes options. Those that are left out stay as they are.

    >>> with safesummary.install(stop_after=20):  # or without `with`, until uninstall()
    ...     pass
    """
    global _installed
    installation = Installation()
    options.configure(**changes)
    with _lock:
        was_installed = _installed
        _installed = True
    if not was_installed:
        _patch_on_import()
    return installation


def uninstall() -> None:
    """Restores stock TensorFlow. Graphs and writers that were already made stay safe."""
    global _installed
    with _lock:
        _installed = False
        ledger.undoing_gaps.clear()
        while _undo:
            _undo.popitem()[1]()


def _wanted() -> list[Route]:
    return ROUTES + (watch_routes.ROUTES if options.current().watch else [])


def _patch_on_import() -> None:
    """Applies the wanted routes of each package now, or once that package is imported."""
    if not _installed:
        return
    import wrapt

    for package in dict.fromkeys(route.package for route in _wanted()):
        wrapt.register_post_import_hook(functools.partial(_patch_package, package), package)


options.on_watch.append(_patch_on_import)


def _patch_package(package: str, module: Any) -> None:
    # TensorFlow 1 swaps its entry in sys.modules while it is being imported.
    version = str(getattr(sys.modules.get(package, module), "__version__", ""))
    numbers = versions.parse(version)
    supported = package != "tensorflow" or versions.check(version)
    for route in _wanted():
        if route.package == package and _installed and route.exists(numbers):
            try:
                *path, name = route.attribute.split(".")
                owner = functools.reduce(getattr, path, importlib.import_module(route.module))
                with _lock:
                    if route not in _undo:
                        _undo[route] = route.apply(owner, name, functools.partial(_choose, route))
            except Exception as error:
                if supported or route.loss:
                    _say_unprotected(route, error)


def _choose(route: Route, stock: Callable[..., Any]) -> Callable[..., Any]:
    safe = None if options.current().disable else _load(route)
    if safe is None or sys.modules["safesummary._core.guard"].is_switched_off():
        return stock

    def call(*args: Any, **kwargs: Any) -> Any:
        if not patch.accepts(safe, len(args), tuple(kwargs), route.wraps):
            result = stock(*args, **kwargs)  # if the call is simply wrong, stock raises
            _say_unknown_arguments(route)
            return result
        if route.wraps:
            return patch.call_wrapper(safe, stock, args, kwargs)
        if hasattr(safe, "in_place_of"):
            return safe.in_place_of(stock, *args, **kwargs)
        return safe(*args, **kwargs)

    return call


@functools.lru_cache(maxsize=None)
def _load(route: Route) -> Callable[..., Any] | None:
    """Imports a replacement only now, so that installing does not import TensorFlow or NumPy."""
    if "tensorflow" not in sys.modules:  # Keras on another backend
        return None
    try:
        is_old = _import("_tf").IS_OLD
    except Exception as error:
        versions.say_unusable(sys.modules["tensorflow"].__version__, error)
        return None
    try:
        if is_old and route.replacement.startswith(("_api.v2", "_api.tracing")):
            return None
        _import("_core.guard")
        module, path = route.replacement.split(":")
        return functools.reduce(getattr, path.split("."), _import(module))
    except Exception as error:
        _say_unprotected(route, error)
        return None


def _import(module: str) -> Any:
    return importlib.import_module(f"safesummary.{module}")


def _say_unprotected(route: Route, error: Exception) -> None:
    loss = route.loss or f"left {route.protects} unprotected"
    if route.is_for_undoing:
        ledger.undoing_gaps.add(route.protects)
    if ledger.is_first_time(route.protects, "unprotected"):
        ledger.say(
            f"{loss}: cannot patch {route.module}.{route.attribute} "
            f"({type(error).__name__}: {error}). The other routes are patched."
        )


def _say_unknown_arguments(route: Route) -> None:
    if route.is_for_undoing:
        ledger.undoing_gaps.add(route.protects)
    if ledger.is_first_time(route.protects, "arguments"):
        ledger.say(
            f"left a call of {route.module}.{route.attribute} unprotected: "
            "it has arguments that this release of safesummary does not know."
        )
