"""The further places that `install()` patches, only with the option `watch`."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .._core import ledger
from . import patch
from .routes import Route

_ELSEWHERE = {"jax": "JAX_DEBUG_NANS=1", "torch": "torch.autograd.set_detect_anomaly(True)"}

_FOR_UNDOING = {
    "functions:end_trace": "what a traced step writes besides its update",
    "tapes:enter": "what an eager step writes besides its update",
    "tapes:leave": "what an eager step writes besides its update",
    "tapes:gradient": "what a step writes besides its update, or check its loss",
    "tapes:graph_gradients": "a Session's step whose loss alone is bad",
    "replicas:run": "all that an eager `fit` writes",
    "writes": "all that eager code writes",
    "layers:call": "the seeds and counters of layers",
}
"""By hook or by module of hooks: what skip cannot put back without it."""
_FOR_WATCHING = {
    "optimizers:scale_loss": "may take an overflow under loss scaling for a fault",
    "optimizers": "cannot see or skip the updates of this optimizer",
    "session_run:run": "cannot see or skip the updates of a Session",
    "session_run": "may disturb a Session's own checks, or miss an update in silence",
    "fit": "may not name the batch, and may show Keras' callbacks the logs of a skipped one",
    "inference": "may not check `evaluate` and `predict`",
    "exports": "may leave its check in a function that is exported or compiled",
}

# fmt: off
_TENSORFLOW = [
    ("training.optimizer", "Optimizer.apply_gradients", "optimizers:apply_gradients"),
    ("training.experimental.loss_scale_optimizer",
     "MixedPrecisionLossScaleOptimizer.apply_gradients", "optimizers:apply_gradients"),
    ("training.experimental.loss_scale_optimizer",
     "MixedPrecisionLossScaleOptimizer._scale_loss", "optimizers:scale_loss"),
    ("training.basic_session_run_hooks", "NanTensorHook.after_run", "session_run:check_loss"),
    ("client.session", "BaseSession.run", "session_run:run"),
    ("client.session", "BaseSession.make_callable", "session_run:make_callable"),
    ("client.session", "BaseSession._make_callable_from_options", "session_run:callable_from"),
    ("ops.numerics", "add_check_numerics_ops", "session_run:add_checks"),
    ("eager.backprop", "GradientTape.gradient", "tapes:gradient"),
    ("eager.backprop", "_gradient_function", "tapes:op_gradient"),
    ("ops.gradients_util", "_GradientsHelper", "tapes:graph_gradients"),
    ("ops.gradients_util", "_MaybeCompile", "tapes:graph_op_gradient"),
]
_WRITES = {
    **dict.fromkeys(("assign", "assign_add", "assign_sub"), "writes:assign"),
    **dict.fromkeys(("scatter_update", "scatter_add", "scatter_sub"), "writes:scatter"),
    **dict.fromkeys(("scatter_nd_update", "scatter_nd_add", "scatter_nd_sub"), "writes:scatter"),
    "_strided_slice_assign": "writes:scatter",
}
_TENSORFLOW_2 = [
    *(("python.ops.resource_variable_ops", f"BaseResourceVariable.{name}", to)
      for name, to in _WRITES.items()),
    ("python.ops.stateful_random_ops", "Generator.skip", "writes:draw"),
    ("python.eager.function", "ConcreteFunction._call_flat", "writes:call_function"),
    ("python.distribute.distribute_lib", "StrategyExtendedV1.call_for_each_replica",
     "replicas:run"),
    ("python.eager.backprop", "GradientTape.__enter__", "tapes:enter"),
    ("python.eager.backprop", "GradientTape.__exit__", "tapes:leave"),
    # This is called when a traced function's Python has run, and it can still gain inputs.
    ("python.framework.func_graph", "check_func_mutation", "functions:end_trace"),
    ("python.eager.function", "ConcreteFunction.__call__", "exports:call"),
    ("python.eager.def_function", "Function.get_concrete_function",
     "exports:get_concrete_function"),
    ("python.saved_model.signature_serialization", "_get_signature", "exports:save"),
    ("python.saved_model.save", "_AugmentedGraphView._maybe_uncache_variable_captures",
     "exports:save"),
    ("lite.python.lite", "TFLiteFrozenGraphConverterV2.__init__", "exports:convert"),
]
# The most common kind of variable has its own wrappers of these, for weakly typed tensors.
_SINCE_2_14 = [("ops.resource_variable_ops", f"ResourceVariable.{name}", "writes:assign")
               for name in ("assign", "assign_add", "assign_sub")]
_SINCE_2_11 = [("eager.polymorphic_function.function_context", "_enclosing_xla_context",
                "exports:retrace_for_vectorizing")]
_IN_2_10 = [("eager.function_context", "_enclosing_xla_context", "exports:retrace_for_vectorizing")]
_BEFORE_2_15 = [("framework.func_graph", "dismantle_func_graph", "functions:skip_dismantling")]
_CALLBACKS = [
    ("CallbackList.on_epoch_begin", "fit:begin_epoch"),
    ("CallbackList.on_train_batch_begin", "fit:begin_batch"),
    ("CallbackList.on_train_batch_end", "fit:end_batch"),
    ("CallbackList.on_epoch_end", "fit:end_epoch"),
    ("CallbackList.on_train_end", "fit:end"),
    ("CallbackList.on_test_end", "inference:end"),
    ("CallbackList.on_predict_end", "inference:end"),
]
_MODEL = [
    ("Model.fit", "fit:fit"),
    ("Model.train_on_batch", "fit:train_on_batch"),
    *((f"Model.{name}", "inference:evaluate") for name in ("evaluate", "test_on_batch")),
    *((f"Model.{name}", "inference:predict") for name in ("predict", "predict_on_batch")),
]
_KERAS_3 = [
    ("optimizers.base_optimizer", "BaseOptimizer.apply", "optimizers:apply"),
    ("optimizers.loss_scale_optimizer", "LossScaleOptimizer._tf_apply", "optimizers:apply"),
    ("optimizers.loss_scale_optimizer", "LossScaleOptimizer.scale_loss", "optimizers:scale_loss"),
    ("layers.layer", "Layer.__call__", "layers:call"),
    ("trainers.data_adapters.data_adapter_utils", "unpack_x_y_sample_weight",
     "layers:unpack_batch"),
    *(("models.model", *hook) for hook in _MODEL),
    *(("callbacks.callback_list", *hook) for hook in _CALLBACKS),
]
_EARLY_KERAS_3 = [("metrics.metric", "Metric.add_variable", "writes:add_metric_variable")]
_LATE_KERAS_3 = [("optimizers", "MultiOptimizer.apply", "optimizers:apply")]
_KERAS_2 = [
    *(("mixed_precision.loss_scale_optimizer", f"{name}.get_scaled_loss", "optimizers:scale_loss")
      for name in ("LossScaleOptimizer", "LossScaleOptimizerV3")),
    *((module, f"{name}.apply_gradients", "optimizers:apply_gradients") for module, name in [
        ("optimizers.optimizer", "Optimizer"),
        ("optimizers.legacy.optimizer_v2", "OptimizerV2"),
        ("mixed_precision.loss_scale_optimizer", "LossScaleOptimizer"),
        ("mixed_precision.loss_scale_optimizer", "LossScaleOptimizerV3")]),
    ("engine.base_layer", "Layer.__call__", "layers:call"),
    ("engine.data_adapter", "unpack_x_y_sample_weight", "layers:unpack_batch"),
    *(("engine.training", *hook) for hook in _MODEL),
    *(("callbacks", *hook) for hook in _CALLBACKS),
]
_BEFORE_2_12 = {
    "optimizers.optimizer": "optimizers.optimizer_experimental.optimizer",
    "optimizers.legacy.optimizer_v2": "optimizers.optimizer_v2.optimizer_v2",
}
_OLDER_KERAS_2 = [(_BEFORE_2_12.get(module, module), name, to) for module, name, to in _KERAS_2]
# fmt: on


def _on_tensorflow_backend(owner: Any, name: str, router: patch.Router) -> patch.Undo:
    backend = sys.modules["keras.src.backend"].backend()
    if backend == "tensorflow":
        return patch.replace(owner, name, router)
    if ledger.is_first_time("watch", "backend"):
        hint = f" There, {_ELSEWHERE[backend]} finds a NaN." if backend in _ELSEWHERE else ""
        ledger.say(f"watch cannot see the updates of Keras' {backend} backend.{hint}")
    return lambda: None


def _has_multi_optimizer(version: tuple[int, ...]) -> bool:
    return "keras.src.optimizers.multi_optimizer" in sys.modules


def _loss_without(hook: str) -> tuple[str, bool]:
    """The `loss` of a route to this hook, and whether it `is_for_undoing`."""
    for key in hook, hook.partition(":")[0]:
        if key in _FOR_UNDOING:
            return f"skip cannot undo {_FOR_UNDOING[key]}", True
        if key in _FOR_WATCHING:
            return f"watch {_FOR_WATCHING[key]}", False
    return "watch may not name the op or the input where NaN is born", False


def _routes(
    root: str,
    table: list[tuple[str, str, str]],
    exists: Callable[[tuple[int, ...]], bool] = lambda version: True,
    apply: Callable[..., patch.Undo] = patch.replace,
) -> list[Route]:
    package = root.split(".")[0]
    return [
        Route(
            package,
            f"{root}.{module}",
            name,
            f"_watch.hooks.{to}",
            f"{name} (watch)",
            exists,
            True,
            apply,
            *_loss_without(to),
        )
        for module, name, to in table
    ]


ROUTES = [
    *_routes("tensorflow.python", _TENSORFLOW),
    *_routes("tensorflow", _TENSORFLOW_2, lambda version: version >= (2,)),
    *_routes("tensorflow.python", _BEFORE_2_15, lambda version: (2,) <= version < (2, 15)),
    *_routes("tensorflow.python", _SINCE_2_14, lambda version: version >= (2, 14)),
    *_routes("tensorflow.python", _SINCE_2_11, lambda version: version >= (2, 11)),
    *_routes("tensorflow.python", _IN_2_10, lambda version: version == (2, 10)),
    *_routes("keras.src", _KERAS_3, lambda version: version >= (3,), _on_tensorflow_backend),
    *_routes("keras.src", _EARLY_KERAS_3, lambda version: (3,) <= version < (3, 11)),
    *_routes("keras", _LATE_KERAS_3, _has_multi_optimizer, _on_tensorflow_backend),
    *_routes("keras.src", _KERAS_2, lambda version: (2, 13) <= version < (3,)),
    *_routes("keras", _KERAS_2, lambda version: version == (2, 12)),
    *_routes("keras", _OLDER_KERAS_2, lambda version: (2, 10) <= version < (2, 12)),
    *_routes("tf_keras.src", _KERAS_2),
]
