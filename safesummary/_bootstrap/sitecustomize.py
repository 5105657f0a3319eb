"""Python runs this at start-up in a program started by `safesummary run`, and in its children."""

import os
import sys


def _start():
    # type: () -> None
    """A child may be any Python, so this keeps to syntax that they all have."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    sys.path_importer_cache.pop(here, None)

    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that we are standing in front of
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        _install(os.path.dirname(here))


def _install(package):
    # type: (str) -> None
    if sys.version_info < (3, 7):
        return
    import importlib.util

    if importlib.util.find_spec("wrapt") is None:  # then there is no TensorFlow either
        return
    if "safesummary" not in sys.modules:  # by its path: it need not be installed in this Python
        spec = importlib.util.spec_from_file_location("safesummary", package + "/__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["safesummary"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["safesummary"])
    sys.modules["safesummary"].install()


_start()
