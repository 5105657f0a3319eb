"""Every place that `install()` patches."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple

from . import patch

_TF = "tensorflow.python."
_KINDS = ("histogram", "scalar", "image", "audio", "text")
_OTHER_ADDS = ("add_graph", "add_meta_graph", "add_run_metadata", "add_session_log")
_BOARD_METHOD = re.compile(
    r"on_|set_model|_(log|write_keras|write_custom|configure|start|stop|push)_"
)


def _any(version: tuple[int, ...]) -> bool:
    return True


def _since(*least: int) -> Callable[[tuple[int, ...]], bool]:
    return lambda version: version >= least


class Route(NamedTuple):
    package: str
    """It is patched once this has been imported."""
    module: str
    attribute: str
    replacement: str
    """`module:attribute` in this package, imported when it is first called."""
    protects: str
    exists: Callable[[tuple[int, ...]], bool] = _any
    """Whether this version of `package` should have the attribute."""
    wraps: bool = False
    """Whether the replacement takes the stock function as its first argument."""
    apply: Callable[..., patch.Undo] = patch.replace
    loss: str = ""
    """What is lost without it, if that is more than the protection of one function."""
    is_for_undoing: bool = False


def _tensorflow(module: str, attribute: str, *rest: str, **more: object) -> Route:
    return Route("tensorflow", _TF + module, attribute, *rest, **more)  # type: ignore[arg-type]


def _file_writer(method: str, replacement: str, wraps: bool = False) -> Route:
    place = "summary.writer.writer", f"FileWriter.{method}"
    protects = "tf.compat.v1.summary.FileWriter"
    return _tensorflow(*place, f"_api.file_writer:{replacement}", protects, wraps=wraps)


def _board_methods(module: object, name: str, router: patch.Router) -> patch.Undo:
    """Patches those of the callback's hooks and their steps that this Keras has."""
    board = getattr(module, name)
    undos = [patch.replace(board, m, router) for m in list(vars(board)) if _BOARD_METHOD.match(m)]

    def undo() -> None:
        for undo_one in undos:
            undo_one()

    return undo


def _keras(
    package: str, exists: Callable[[tuple[int, ...]], bool], checkpoint: str, *boards: str
) -> list[Route]:
    """The routes of one Keras, given the modules that hold ModelCheckpoint and TensorBoard."""
    saves = "ModelCheckpoint._save_model", "_patches.savers:keras_save", "Keras checkpoints"
    logs = "TensorBoard", "_patches.keras_board:run", "Keras' TensorBoard callback"
    utilities = f"{package}.src.utils" if checkpoint.startswith("src.") else f"{package}.utils"
    prints = "print_msg", "_patches.progress_bar:print_msg", "Keras' progress bar"
    return [
        Route(package, f"{utilities}.io_utils", *prints, exists, wraps=True),
        Route(package, f"{package}.{checkpoint}", *saves, exists, wraps=True),
        *(
            Route(package, f"{package}.{board}", *logs, exists, wraps=True, apply=_board_methods)
            for board in boards
        ),
    ]


def _tensorboard(kind: str) -> Route:
    module = f"tensorboard.plugins.{kind}.summary_v2"
    return Route(module, module, kind, f"_api.v2:{kind}", f"tensorboard.summary.v2.{kind}")


_V2 = {"exists": _since(2)}
_WRAPS = {"wraps": True}

# fmt: off
ROUTES = [
    # The TF2 API. Before 2.16 tf.summary holds TensorBoard's own functions, or else lacks them.
    *(_tensorboard(kind) for kind in _KINDS),
    *(Route("tensorflow", "tensorflow", f"{api}.{kind}", f"_api.v2:{kind}", f"tf.summary.{kind}",
            lambda version: (2,) <= version < (2, 16), apply=patch.supply)
      for api in ("summary", "compat.v2.summary") for kind in _KINDS),
    *(_tensorflow("summary.tb_summary", kind, f"_api.v2:{kind}", f"tf.summary.{kind}",
                  exists=_since(2, 16)) for kind in _KINDS),
    *(_tensorflow("ops.summary_ops_v2", name, f"_api.v2:{name}", f"tf.summary.{name}", **_V2)
      for name in ("write", "write_raw_pb", "set_step", "flush")),
    *(_tensorflow("ops.summary_ops_v2", name, f"_api.tracing:{name}", f"tf.summary.{name}", **_V2)
      for name in ("trace_on", "trace_export", "graph")),
    _tensorflow("ops.summary_ops_v2", "create_file_writer_v2", "_api.v2:create_file_writer",
                "tf.summary.create_file_writer", **_V2),
    _tensorflow("eager.polymorphic_function.function_context", "_enclosing_xla_context",
                "_tf.training.retracing:retrace_for_xla", "nested functions under XLA",
                exists=_since(2, 11), **_WRAPS),
    _tensorflow("eager.function_context", "_enclosing_xla_context",
                "_tf.training.retracing:retrace_for_xla", "nested functions under XLA",
                exists=lambda version: version == (2, 10), **_WRAPS),
    # The graph API, and the ops that older wrappers call directly.
    *(_tensorflow("summary.summary", kind, f"_api.v1:{kind}", f"tf.compat.v1.summary.{kind}")
      for kind in (*_KINDS, "merge")),
    *(_tensorflow("ops.gen_logging_ops", f"{kind}_summary", f"_api.v1:{kind}_op",
                  f"the v1 {kind} op") for kind in _KINDS[:2]),
    *(_tensorflow("ops.gen_summary_ops", f"write_{kind}_summary", f"_api.v1:write_{kind}_op",
                  f"tf.contrib.summary.{kind}") for kind in _KINDS[:2]),
    _file_writer("__init__", "FileWriter.__init__"),
    _file_writer("add_summary", "add_summary", **_WRAPS),
    *(_file_writer(name, "add_other", **_WRAPS) for name in _OTHER_ADDS),
    _tensorflow("framework.importer", "_import_graph_def_internal",
                "_patches.imported_graphs:import_graph_def", "imported graphs", **_WRAPS),
    # Checkpoints, and what an Estimator does about a NaN loss.
    _tensorflow("training.saver", "Saver.save", "_patches.savers:saver_save",
                "v1 Saver checkpoints", **_WRAPS),
    _tensorflow("checkpoint.checkpoint_management", "CheckpointManager.save",
                "_patches.savers:manager_save", "CheckpointManager checkpoints", **_V2, **_WRAPS),
    _tensorflow("training.checkpoint_management", "CheckpointManager.save",
                "_patches.savers:manager_save", "CheckpointManager checkpoints",
                exists=lambda version: version < (2,), **_WRAPS),
    _tensorflow("training.basic_session_run_hooks", "NanTensorHook.after_run",
                "_patches.estimator:after_run", "Estimator's NaN loss", **_WRAPS),
    _tensorflow("training.basic_session_run_hooks", "SummarySaverHook.begin",
                "_patches.estimator:begin_summaries", "Estimator's NaN loss", **_WRAPS),
    # Keras' callbacks. Keras 2 backs up through a CheckpointManager, and has a second TensorBoard
    # callback for graph mode.
    *_keras("keras", _since(3), "src.callbacks.model_checkpoint", "src.callbacks.tensorboard"),
    *_keras("keras", lambda version: (2, 13) <= version < (3,),
            "src.callbacks", "src.callbacks", "src.callbacks_v1"),
    *_keras("keras", lambda version: (2, 10) <= version < (2, 13),
            "callbacks", "callbacks", "callbacks_v1"),
    *_keras("tf_keras", _any, "src.callbacks", "src.callbacks", "src.callbacks_v1"),
    Route("keras", "keras.src.callbacks.backup_and_restore", "BackupAndRestore._save_model",
          "_patches.savers:keras_backup", "Keras backups", _since(3, 1), wraps=True),
    _tensorflow("keras.callbacks_v1", "TensorBoard", "_patches.keras_board:run",
                "Keras' TensorBoard callback", exists=lambda version: version < (2,),
                apply=_board_methods, **_WRAPS),
]
# fmt: on
