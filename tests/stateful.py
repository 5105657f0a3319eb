"""Seeded random training programs with state and bad batches, for the promise of `skip`."""

import csv
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from support import INF, IS_V1, NAN, v1
from watching import IS_KERAS_3, keras, two_replicas

FITS = ["fit", "fit with XLA", "fit with several steps a call", "eager fit", "two replicas"]
WAYS = [*FITS, "function", "XLA", "loop in a function", "eager", "session"]
LAYERS = ["BatchNorm", "stateful RNN", "dropout"]
WRITTEN = ["EMA", "normalizer", "metric", "module", "meant Inf", "gauge", "mask", "buffer"]
PLACES = ["before the tape", "under the tape", "after the update"]
FLOWS = ["plain", "plain", "cond", "loop", "function"]
CALLBACKS = ["TerminateOnNaN", "EarlyStopping", "ReduceLROnPlateau", "CSVLogger", "ModelCheckpoint"]
FAULTS = ["NaN input", "Inf target", "gradient", "state alone"]
HABITS = ["repairs gradients", "draws noise", "unused NaN row", "unrun assign", "split step"]
BATCHES = 6
ROWS = 4
EPOCHS = 4


class Program(NamedTuple):
    way: str
    layers: list
    written: dict
    """The place and the control flow of each piece of state that the step writes by itself."""
    update_flow: str
    optimizer: str
    callbacks: list
    returns_raw_loss: bool
    uses_resources: bool
    habits: list
    faults: dict
    """By the index of the batch."""
    batches: int = BATCHES


def generate(seed):
    random = np.random.RandomState(seed)
    way = WAYS[seed % len(WAYS)]

    def pick(options):
        return options[random.randint(len(options))]

    def some(options):
        return [option for option in options if random.rand() < 0.6]

    # A hand-written eager step runs from the tape to the optimizer. Replicas must wait for each
    # other in the update, which TensorFlow does not allow under control flow.
    places = ["under the tape"] if way == "eager" else PLACES
    flows = ["plain"] if way == "two replicas" else FLOWS
    written = {name: (pick(places), pick(flows)) for name in some(WRITTEN)}
    update_flow = "plain" if way == "session" else pick([f for f in flows if f != "loop"])
    layers = some(LAYERS)
    if way == "two replicas":  # whose variables cannot scatter
        written.pop("buffer", None)
    if way == "two replicas" and "stateful RNN" in layers:  # Keras refuses that
        layers.remove("stateful RNN")
    # The manual lists where an update stays that was itself finite.
    can_undo = update_flow == "plain" and way != "session" and "normalizer" in written
    kinds = FAULTS if can_undo else FAULTS[:-1]
    faults = {int(index): pick(kinds) for index in random.choice(BATCHES, random.randint(1, 4))}
    habits = [habit for habit in HABITS if random.rand() < 0.4]
    if "repairs gradients" in habits:  # which makes such a batch a sound one
        faults = {at: "Inf target" if kind == "gradient" else kind for at, kind in faults.items()}
    if "split step" in habits and way == "function":  # its step is the function of the gradients
        written = {name: ("under the tape", flow) for name, (_, flow) in written.items()}
        faults = {at: "NaN input" if kind == FAULTS[-1] else kind for at, kind in faults.items()}
        habits = [habit for habit in habits if habit not in ("repairs gradients", "draws noise")]
    return Program(
        way=way,
        layers=layers,
        written=written,
        update_flow=update_flow,
        optimizer=pick(["SGD", "Adam", "RMSprop"]),
        callbacks=some(CALLBACKS),
        returns_raw_loss=way != "fit with several steps a call" and random.rand() < 0.3,
        uses_resources=random.rand() < 0.5,
        habits=habits,
        faults=faults,
    )


def with_outlier(program):
    """The same program with enough batches to know their usual size, and then an outlier."""
    return program._replace(batches=13, faults={11: "outlier"}, callbacks=[])


def batches(program, with_bad_ones):
    """The columns are three features, a target, a gate before a sqrt, and a further statistic."""
    data = np.random.RandomState(0).normal(size=[program.batches, ROWS, 6]).astype("f")
    data[..., 4] = 1
    if "repairs gradients" in program.habits:
        data[::2, 0, 4] = 0
    planted = dict(zip(FAULTS, [(1, NAN), (3, INF), (4, 0), (5, NAN)]))
    planted["outlier"] = 3, 1e7
    for index, kind in program.faults.items():
        column, value = planted[kind]
        data[index, index % ROWS, column] = value
    return data if with_bad_ones else np.delete(data, list(program.faults), 0)


def run(program, with_bad_ones, directory):
    """All that the run leaves, by name, and the program's own count of its steps."""
    data = batches(program, with_bad_ones)
    if program.way == "session":
        return _in_session(program, data)
    keras.utils.set_random_seed(0)
    strategy = two_replicas() if program.way == "two replicas" else tf.distribute.get_strategy()
    with strategy.scope():
        trainer = _Trainer(program)
    results = _fit(trainer, strategy, data, directory) if program.way in FITS else {}
    if program.way not in FITS:
        _loop(trainer, data)
    for index, variable in enumerate(trainer.everything()):
        parts = strategy.experimental_local_results(getattr(variable, "_value", variable))
        results[f"variable {index}"] = [part.numpy() for part in parts]
    return results, int(trainer.steps.numpy())


def _own(value, name):
    """A variable of which each replica has its own."""
    return tf.Variable(
        value,
        trainable=False,
        name=name,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def _under(flow, action, data):
    """Runs `action` once. The data decides on that, so that no branch can be folded away."""

    def once(*_):
        with tf.control_dependencies(None if tf.executing_eagerly() else _as_ops(action())):
            return tf.constant(False)

    if flow == "plain" or tf.executing_eagerly():
        return action()
    is_on = tf.reduce_all(data[:, 4] >= 0)
    if flow == "cond":
        return tf.cond(is_on, once, lambda: tf.constant(False))
    if flow == "loop":
        return tf.while_loop(lambda more: more, lambda _: [once()], [is_on])
    return tf.function(once, autograph=False)()


def _as_ops(results):
    is_session = not v1.get_default_graph().building_function
    return [tf.group(results)] if is_session else []


class _Trainer:
    """It is no layer, so its counter is the program's own."""

    def __init__(self, program):
        self.program = program
        layers = keras.layers
        hidden = [layers.Dense(4, "tanh")]
        if "stateful RNN" in program.layers:
            hidden += [layers.Reshape([2, 2]), layers.SimpleRNN(4, stateful=True, unroll=True)]
        if "BatchNorm" in program.layers:
            hidden.append(layers.BatchNormalization())
        if "dropout" in program.layers and IS_KERAS_3:  # Keras 2's has no variable
            hidden.append(layers.Dropout(0.2))
        rows = ROWS if "stateful RNN" in program.layers else None
        first = keras.Input([3], batch_size=rows)
        self.network = keras.Sequential([first, *hidden, layers.Dense(1)])
        self.table = tf.Variable(_table(program), name="table")
        self.weights = [*self.network.trainable_variables, self.table]
        self.optimizer = getattr(keras.optimizers, program.optimizer)(0.05)
        if hasattr(self.optimizer, "build"):
            self.optimizer.build(self.weights)
        else:
            self.optimizer._create_all_weights(self.weights)
        self.loss = keras.metrics.Mean(name="loss")
        self.error = keras.metrics.MeanAbsoluteError(name="error")
        self.steps = _own(0, "steps")
        self.state = _state(_own)
        self.noise = tf.random.Generator.from_seed(1)

    def everything(self):
        slots = self.optimizer.variables
        layers = (variable for layer in self.network.layers for variable in layer.variables)
        cells = [state for layer in self.network.layers for state in getattr(layer, "states", ())]
        metrics = [*self.loss.variables, *self.error.variables]
        own = slots() if callable(slots) else slots
        return [*layers, *cells, *own, *metrics, *self.state.values(), self.table, self.noise.state]

    def write(self, place, data):
        actions = _writers(self.state, data, self.weights[0])
        actions["metric"] = lambda: self.error.update_state(data[:, 3], data[:, 1])
        for name, (where, flow) in self.program.written.items():
            if where == place:
                _under(flow, actions[name], data)

    def step(self, data):
        self.steps.assign_add(1)
        self.write("before the tape", data)
        loss, gradients = self.gradients(data)
        self.update(gradients, data)
        self.write("after the update", data)
        return loss

    def gradients(self, data):
        with tf.GradientTape() as tape:
            x = data[:, :3] - self.state["mean"][:3] + _from_state(self.state, self.table)
            if "draws noise" in self.program.habits:
                x += 0.1 * self.noise.normal([3])
            loss = _loss(self.network(x, training=True), data)
            self.loss.update_state(loss)
            self.write("under the tape", data)
        return loss, list(map(tf.convert_to_tensor, tape.gradient(loss, self.weights)))

    def update(self, gradients, data):
        pairs = list(zip(_repaired(self.program, gradients, data), self.weights))
        _under(self.program.update_flow, lambda: self.optimizer.apply_gradients(pairs), data)


def _table(program):
    return np.float32([0.1, NAN if "unused NaN row" in program.habits else 0])


def _from_state(state, table):
    """A number from a weight, a mask and a buffer, of each of which only a part is used."""
    sampled = tf.reduce_sum(tf.gather(state["buffer"], [1]))
    return tf.gather(table, [0]) + 0.1 * (tf.reduce_max(state["mask"]) + sampled)


def _repaired(program, gradients, data):
    """The program repairs only those of a finite batch."""
    if "repairs gradients" not in program.habits:
        return gradients
    is_bad = ~tf.reduce_all(tf.math.is_finite(data))
    return [tf.where(is_bad | tf.math.is_finite(g), g, tf.zeros_like(g)) for g in gradients]


def _state(make):
    shapes = {"ema": [3, 4], "mean": [6], "count": [], "module/hidden": [3]}
    shapes.update(gauge=[], mask=[3], buffer=[4])
    state = {name: make(np.zeros(shape, "f"), name) for name, shape in shapes.items()}
    state["module/counter"] = make(np.int64(0), "module/counter")
    state["lowest"] = make(np.full([2], INF, "f"), "lowest")
    return state


def _writers(state, data, kernel):
    def normalizer():
        mean = 0.9 * state["mean"] + 0.1 * tf.reduce_mean(data, 0)
        return [state["mean"].assign(mean), state["count"].assign_add(1.0)]

    def module():  # as Sonnet's moving average
        hidden = state["module/hidden"]
        counted = state["module/counter"].assign_add(1)
        return [counted, hidden.assign_sub(0.1 * (hidden - tf.reduce_mean(data[:, :3], 0)))]

    def lowest():  # the second of these never meets a value
        seen = tf.stack([tf.reduce_min(data[:, 0]), INF])
        return state["lowest"].assign(tf.minimum(state["lowest"], seen))

    def mask():
        best = tf.equal(data[0, :3], tf.reduce_max(data[0, :3]))
        return state["mask"].assign(tf.where(best, data[0, :3], tf.fill([3], -INF)))

    def gauge():  # which is 0 / 0 in most batches
        is_high = tf.cast(data[:, 0] > 1.5, tf.float32)
        return state["gauge"].assign(tf.reduce_sum(is_high * data[:, 2]) / tf.reduce_sum(is_high))

    return {
        "gauge": gauge,
        "mask": mask,
        "buffer": lambda: state["buffer"].scatter_nd_update([[1], [2]], data[:2, 0]),
        "EMA": lambda: state["ema"].assign_sub(0.5 * (state["ema"] - tf.convert_to_tensor(kernel))),
        "normalizer": normalizer,
        "module": module,
        "meant Inf": lowest,
    }


def _loss(guess, data):
    penalty = tf.sqrt(data[:, 4] * (1 + tf.square(guess[:, 0])))
    return tf.reduce_mean(tf.square(guess[:, 0] - data[:, 3]) + penalty)


def _loop(trainer, data):
    way = trainer.program.way
    if way == "loop in a function":

        @tf.function(autograph=False)
        def epoch(rows):
            def body(index):
                trainer.step(rows[index])
                return [index + 1]

            tf.while_loop(lambda index: index < len(data), body, [0])

        calls = [functools.partial(epoch, tf.constant(data))]
    elif way == "function" and "split step" in trainer.program.habits:
        gradients = tf.function(trainer.gradients, autograph=False)
        update = tf.function(trainer.update, autograph=False)

        def split_step(batch):
            trainer.steps.assign_add(1)
            update(gradients(batch)[1], batch)

        calls = [functools.partial(split_step, tf.constant(batch)) for batch in data]
    else:
        traced = tf.function(trainer.step, jit_compile=way == "XLA", autograph=False)
        step = trainer.step if way == "eager" else traced
        calls = [functools.partial(step, tf.constant(batch)) for batch in data]
    for call in calls * EPOCHS:
        call()


def _fit(trainer, strategy, data, directory):
    program = trainer.program

    class Model(keras.Model):
        def call(self, x):
            return self.network(x[:, :3])

        @tf.autograph.experimental.do_not_convert
        def train_step(self, batch):
            loss = trainer.step(batch)
            if program.returns_raw_loss:
                return {"loss": loss}
            return {metric.name: metric.result() for metric in self.metrics}

        @property
        def metrics(self):
            return [trainer.loss, trainer.error]

    with strategy.scope():
        model = Model()
        model.network = trainer.network
        model(tf.zeros([ROWS, 6]))
        model.compile(
            trainer.optimizer,
            jit_compile=program.way == "fit with XLA",
            run_eagerly=program.way == "eager fit",
            steps_per_execution=2 if "several" in program.way else 1,
        )
    directory.mkdir()
    every = {
        "TerminateOnNaN": {},
        "EarlyStopping": {"monitor": "loss", "patience": 1, "min_delta": 0.05},
        "ReduceLROnPlateau": {"monitor": "loss", "patience": 1, "min_delta": 0.2},
        "CSVLogger": {"filename": str(directory / "log.csv")},
        "ModelCheckpoint": {
            "filepath": str(directory / "{epoch}.weights.h5"),
            "monitor": "loss",
            "save_best_only": True,
            "save_weights_only": True,
        },
    }
    callbacks = [getattr(keras.callbacks, name)(**every[name]) for name in program.callbacks]
    dataset = tf.data.Dataset.from_tensor_slices(data)
    history = model.fit(dataset, epochs=EPOCHS, verbose=0, shuffle=False, callbacks=callbacks)
    results = {f"history of {name}": values for name, values in history.history.items()}
    results["saved epochs"] = sorted(int(path.name[0]) for path in directory.glob("*.h5"))
    if "CSVLogger" in program.callbacks:
        rows = csv.DictReader((directory / "log.csv").read_text().splitlines())
        results["CSV"] = [float(row["loss"]) for row in rows]
    return results


def _in_session(program, data):
    def make(value, name, trainable=False):
        resource = program.uses_resources or not IS_V1  # whose cond takes no reference
        return v1.get_variable(name, initializer=value, trainable=trainable, use_resource=resource)

    # One thread, because stock lets the update race the reads of reference variables.
    config = v1.ConfigProto(inter_op_parallelism_threads=1)
    with tf.Graph().as_default() as graph, v1.Session(config=config) as session:
        batch = v1.placeholder(tf.float32, [ROWS, 6])
        kernel = make(np.linspace(-1, 1, 12, dtype="f").reshape([3, 4]), "kernel", trainable=True)
        steps = make(np.int32(0), "steps")
        state = _state(make)
        error = functools.partial(v1.metrics.mean_absolute_error, batch[:, 3], batch[:, 1])

        def write(*places):
            actions = {**_writers(state, batch, kernel), "metric": lambda: error()[1]}
            found = [(name, flow) for name, (at, flow) in program.written.items() if at in places]
            flows = [(name, "cond" if flow != "plain" else flow) for name, flow in found]
            return tf.group(
                [_under("plain" if n == "metric" else flow, actions[n], batch) for n, flow in flows]
            )

        table = make(_table(program), "table", trainable=True)
        if "unrun assign" in program.habits:
            state["mean"].assign(0 * state["mean"] / 0)
        with tf.control_dependencies([write(*PLACES[:2]), steps.assign_add(1)]):
            now = {name: variable.read_value() for name, variable in state.items()}
            x = tf.identity(batch)[:, :3] + _from_state(now, table)
            loss = _loss(tf.tanh(x) @ kernel, batch)
        kinds = {"SGD": "GradientDescent", "Adam": "Adam", "RMSprop": "RMSProp"}
        optimizer = getattr(v1.train, kinds[program.optimizer] + "Optimizer")(0.05)
        gradients = tf.tuple(list(map(tf.convert_to_tensor, tf.gradients(loss, [kernel, table]))))
        pairs = zip(_repaired(program, gradients, batch), [kernel, table])
        optimizer.apply_gradients(pairs, v1.train.get_or_create_global_step(), name="update")
        update = graph.get_operation_by_name("update")
        with tf.control_dependencies([update]):
            kernel = kernel.read_value()
            train = tf.group(update, write(PLACES[2]))
        everything = v1.global_variables() + v1.local_variables()
        session.run([variable.initializer for variable in everything])
        graph.finalize()
        for rows in list(data) * EPOCHS:
            session.run(train, {batch: rows})
        results = session.run({variable.name: variable for variable in everything})
    return results, int(results.pop("steps:0"))
