"""Replaces one function or method in place, hands calls to the replacement, and puts it back."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import types
from typing import Any, Callable, Iterator, Mapping, Sequence

Undo = Callable[[], None]
Router = Callable[[Any], Callable[..., Any]]
"""Given the stock function, returns what a call should run."""

_MOST_SEARCHED = 100_000
"""So many objects are searched for the function beneath a wrapper."""


def _trampoline(*args: Any, _safesummary_route: Any, **kwargs: Any) -> Any:
    return _safesummary_route()(*args, **kwargs)


def replace(owner: Any, name: str, router: Router) -> Undo:
    """Afterwards the stock function is the `__stock__` attribute of what was replaced.

    A module's own function is changed in place, beneath any wrapper that another library has put
    around it. Whichever of us came first, that wrapper is then called as before.
    """
    target = getattr(owner, name)
    if not callable(target):
        raise TypeError(f"{name} is not callable")
    original = None if isinstance(owner, type) else _original(owner, name)
    if original is not None:
        return _swap_code(original, router)
    is_active = True

    @functools.wraps(target)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (router(target) if is_active else target)(*args, **kwargs)

    vars(wrapper).update(__stock__=target, autograph_info__=None)
    inherited = isinstance(owner, type) and name not in vars(owner)
    setattr(owner, name, wrapper)

    def undo() -> None:
        nonlocal is_active
        is_active = False
        if getattr(owner, name, None) is not wrapper:  # another library has wrapped ours since
            return
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, target)

    return undo


def supply(owner: Any, name: str, router: Router) -> Undo:
    """Adds a function if `owner` lacks it."""
    if hasattr(owner, name):
        return lambda: None

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise AttributeError(f"module {owner.__name__!r} has no attribute {name!r}")

    setattr(owner, name, missing)
    restore = replace(owner, name, router)

    def undo() -> None:
        restore()
        if getattr(owner, name, None) is missing:
            delattr(owner, name)

    return undo


def call_wrapper(
    wrapper: Callable[..., Any],
    stock: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Any:
    """Calls `wrapper(stock, *args, **kwargs)`, whatever the keywords are called.

    A keyword that the wrapper cannot take goes around it, and joins the wrapper's own call of
    `stock`. A program's layer may well take `layer=`, and a later Keras may add any keyword.
    """
    foreign = kwargs and _foreign_keywords(wrapper, 1 + len(args), tuple(kwargs))
    if foreign:
        bound = functools.partial(stock, **{name: kwargs[name] for name in foreign})
        stock = functools.update_wrapper(bound, stock)
        kwargs = {name: value for name, value in kwargs.items() if name not in foreign}
    return wrapper(stock, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def accepts(
    function: Callable[..., Any], positional: int, keywords: tuple[str, ...], wraps: bool
) -> bool:
    """Whether such a call fits `function`; if it `wraps`, by way of `call_wrapper`."""
    positional += wraps
    foreign = _foreign_keywords(function, positional, keywords) if wraps else ()
    kept = dict.fromkeys(name for name in keywords if name not in foreign)
    try:
        inspect.signature(function).bind(*range(positional), **kept)
    except TypeError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _foreign_keywords(
    function: Callable[..., Any], positional: int, keywords: tuple[str, ...]
) -> frozenset[str]:
    """Those that name a parameter which is filled by position, or that have nowhere to go."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    filled = spec.args[:positional]
    free = spec.args[positional:] + spec.kwonlyargs
    return frozenset(
        name for name in keywords if name in filled or not (spec.varkw or name in free)
    )


def _original(module: Any, name: str) -> Any:
    """The plain function that `module` defined under this name, whatever now stands there."""

    def is_original(thing: Any) -> bool:
        if type(thing) is not types.FunctionType or thing.__closure__:
            return False
        return thing.__globals__ is vars(module) and thing.__name__ == name

    if is_original(getattr(module, name)):
        return getattr(module, name)
    # A wrapper can keep what it wraps anywhere. `tf.raw_ops` has copies, which must stay stock's.
    wrapping = (member for key, member in vars(module).items() if key != name)
    copies = {
        id(inspect.unwrap(function))
        for function in wrapping
        if type(function) is types.FunctionType
    }
    found = filter(is_original, _reachable_from(getattr(module, name)))
    return next((function for function in found if id(function) not in copies), None)


def _reachable_from(start: object) -> Iterator[object]:
    """The objects nearest to `start`. Unlike `gc.get_referrers`, this works after `gc.freeze()`."""
    seen = {id(start)}
    found = [start]
    for thing in itertools.islice(found, _MOST_SEARCHED):
        yield thing
        for referent in filter(gc.is_tracked, gc.get_referents(thing)):
            if id(referent) not in seen:
                seen.add(id(referent))
                found.append(referent)


def _swap_code(target: Any, router: Router) -> Undo:
    """Changes the function object itself, and so also every name that was bound to it before."""
    name = f"stock {target.__name__}"
    stock: Any = types.FunctionType(target.__code__, target.__globals__, name, target.__defaults__)
    stock.__kwdefaults__ = target.__kwdefaults__
    attributes = dict(vars(target))
    vars(target).update(
        __stock__=stock, __signature__=inspect.signature(target), autograph_info__=None
    )
    target.__kwdefaults__ = {"_safesummary_route": lambda: router(stock)}
    target.__code__ = _trampoline.__code__

    def undo() -> None:
        target.__code__ = stock.__code__
        target.__kwdefaults__ = stock.__kwdefaults__
        target.__dict__ = attributes

    return undo
