"""The ops that judge one stage of a traced step, and that send its reading to Python."""

from __future__ import annotations

from typing import Callable

import numpy as np

from .... import _tf
from ...._core import options
from ...._live import pausing, sending
from ...._live.sink import Sink
from ...._tf import devices, tf
from ...._tf.types import Tensor
from ...replay import diagnose
from ...stores import Stores
from ...types import CheckState, Diagnosis, Reading
from .. import check, placement
from ..evidence import StoredEvidence
from ..update import Update

Receive = Callable[["Sink | None", Reading], None]


class TracedCheck:
    """It keeps the evidence of the alarm. `diagnose` runs later, on the writer thread.

    Attributes:
        home: the device of the variables that it is about.
        gate: a tensor that is ready once the step's sources are no longer needed.
    """

    def __init__(
        self, update: Update, stores: Stores, home: str, mode: str, alone: bool = False
    ) -> None:
        """`mode` and `alone` are as for `check.judge`."""
        self.update = update
        self.home = home
        self._plan = update.plan_replay()
        self._evidence = StoredEvidence(self._plan.sources, stores, home)
        self._device = (update.gradients and update.gradients[0].device) or home
        self._variable = stores.in_variable(home).variable
        with placement.on_host():
            before = CheckState(*tf.unstack(self._variable.read_value()))
        self.judgement = check.judge(update, before, mode, alone)
        # A GPU keeps each step's evidence up to the alarm, so that no update waits for the check.
        is_wanted = before.alarmed < 1 if placement.avoids_branches() else self.judgement.alarm
        with placement.on_host():
            self.gate = self._evidence.keep_if(is_wanted)
        # A NaN often follows a spike before Python has heard of that, so each has its own evidence.
        applies_spikes = update.is_for_optimizer and not options.current().skip_spikes
        batch = self._plan.floats_of_the_batch() if applies_spikes else []
        self._batch = StoredEvidence(batch, stores, home, "spike")
        is_wanted = before.spiked < 1 if placement.avoids_branches() else self.judgement.keeps_batch
        if self._batch.packs:
            with placement.on_host():
                self._batch.keep_if(is_wanted)

    def send_record(self, receive: Receive) -> Tensor:
        """Builds what follows the update. The state is stored only if the step gets this far."""
        record = check.record_of(self.update, self.judgement)
        count = len(self.update.weights)

        def parse(sink: Sink | None, arrays: list[np.ndarray]) -> None:
            receive(sink, Reading.parse(arrays[0], count))

        with placement.on_host():
            after = tf.stack(self.judgement.state)
            with tf.control_dependencies([record]):
                self._variable.assign(after, read_value=False)
            sending.send("watch", [record], parse)
        return record

    def diagnose(self, reading: Reading) -> Diagnosis:
        # If the program could not be held, the replay must leave the device's memory to it.
        device = self._device if pausing.is_paused() else devices.HOST
        with _tf.eagerly():
            given = (self._batch if reading.keeps_batch else self._evidence).read()
            return diagnose.of_graph(self._plan, self.update.suspects(reading), given, device)
