"""Warnings from graphs that must run without Python: in Sessions and in exported models.

What has been said is kept in a hash table, which needs no initialiser and is never saved.
"""

from __future__ import annotations

import json
from typing import Any

from .. import _tf
from .._core import ledger, options
from .._core.guard import Fault
from .._measure.reduce import Point
from .._tf import tf
from .._tf.summaries import gen_logging_ops, gen_lookup_ops

_JOURNAL = "ram://safesummary.journal"
"""How `status()` hears from a Session: a file in this process's memory. Not in TensorFlow 1."""


def nonfinite(tag: Any, step: Any, point: Point, instead: str) -> list[Any]:
    with tf.device("cpu:0"):
        counts = tf.unstack(tf.as_string(point.nonfinite), 3)
        when = "" if step is None else " at step " + tf.as_string(step)
        message = _fill(
            ledger.messages.nonfinite("\0", "\0", "\0" * 4, instead),
            tag,
            when,
            *counts,
            tf.as_string(point.size),
            tag,
        )
        news = tf.equal(_increment("nonfinite " + tag), 1)
        entry = "[" + tf.strings.join(counts, ",") + "] " + tag
        ops = [_say(news, message), *_journal(news, entry)]
        limit = options.current().stop_after
        if limit:
            # One record late, so that a FileWriter can first write this one and raise Diverged.
            running = _increment("streak " + tag) <= limit
            ops.append(
                tf.debugging.Assert(running, [_fill(ledger.messages.stopping("\0", limit), tag)])
            )
        return ops


def end_streak(tag: Any) -> Any:
    with tf.device("cpu:0"):
        return gen_lookup_ops.lookup_table_insert_v2(_table(), "streak " + tag, _zero())


def fault(tag: Any, fault: Fault, where: str) -> Any:
    with tf.device("cpu:0"):
        message = fault.message(tag, where)
        if fault.fatal:
            return tf.debugging.Assert(False, ["safesummary: " + message])
        news = tf.equal(_increment(f"{fault.cause} " + tag), 1)
        return tf.group(_say(news, message), *_journal(bool(fault.dropped), f"[] {fault.cause}"))


def _fill(template: str, *values: Any) -> Any:
    parts = template.split("\0")
    return tf.strings.join([x for pair in zip(parts, (*values, "")) for x in pair])


def _table() -> Any:
    return gen_lookup_ops.mutable_hash_table_v2(tf.string, tf.int64, shared_name="safesummary")


def _zero() -> Any:
    return tf.constant(0, tf.int64)


def _increment(key: Any) -> Any:
    table = _table()
    count = gen_lookup_ops.lookup_table_find_v2(table, key, _zero()) + 1
    with tf.control_dependencies([gen_lookup_ops.lookup_table_insert_v2(table, key, count)]):
        return tf.reshape(count, [])


def _print(condition: Any, text: Any, stream: str) -> Any:
    line = tf.strings.regex_replace(text, r"\p{Cc}", "?") + "\n"
    return gen_logging_ops.print_v2(tf.where(condition, line, ""), stream, end="")


def _say(condition: Any, message: Any) -> Any:
    return _print(condition, "safesummary: " + message, "stderr")


def _journal(condition: Any, entry: Any) -> list[Any]:
    return [] if _tf.IS_V1 else [_print(condition, entry, "file://" + _JOURNAL)]


def _read_journal() -> None:
    if _tf.IS_V1 or not tf.io.gfile.exists(_JOURNAL):
        return
    taken = "ram://safesummary.read"
    tf.io.gfile.rename(_JOURNAL, taken, overwrite=True)
    with tf.io.gfile.GFile(taken, "rb") as journal:
        lines = journal.read().decode(errors="replace").split("\n")[:-1]
    for line in lines:
        counts, subject = line.split(" ", 1)
        if counts == "[]":
            ledger.count_dropped(subject)
        else:
            ledger.count_unwritten(subject, json.loads(counts), 1)


ledger.collectors.append(_read_journal)
