"""Keeps the checkpoints from before a run went wrong out of reach of its later saves.

Each *trouble* is noticed at the first save after it began, and holds the checkpoints from before
it for as long as it lasts. A trouble is a logged tag that is not finite, or a variable.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import time
import weakref
from typing import Callable, Iterable, NamedTuple, Sequence, TypeVar

from .._core import kept, ledger, messages, options, roles
from .._core.guard import guard
from .._tf import tf, v1
from .._tf.training import Variable
from . import checkpoint_files as files
from . import weights

T = TypeVar("T")

_BAD_WEIGHTS, _BAD_STATE, _SOUND = range(3)
"""The grades of a save. State is what is not trainable: statistics and optimizer slots."""

_HELD_FOR_A_TAG = 2
"""The newest save may be of the very step that was then logged as bad."""

_MOST_HOLDS = 3


class Saving(NamedTuple):
    """One call of a saver, as `protect` needs to know it."""

    series: str
    """The prefix or pattern that all its checkpoints share."""
    variables: Sequence[Variable]
    on_disk: Callable[[], list[str]]
    """Gives the series' checkpoints, newest first. They are read only after a restart."""
    session: v1.Session | None = None
    path: str | None = None
    """Where it may write, if its result does not say."""
    loss: float = 0.0
    """As Keras tells its callbacks, which may save before they log."""
    extras: Sequence[str] = ()
    """Other files that belong with the checkpoint."""
    keep_in: str | None = None
    """Where to keep it, if not beside the checkpoint."""


class _Save(NamedTuple):
    path: str
    grade: int
    time: float


class _Trouble(NamedTuple):
    run: str = ""
    tag: str = ""
    began: float = 0.0
    grade: int = _SOUND
    """Less than that for a trouble with variables, which has no tag."""


_series: dict[str, _Series] = {}
_once_finite: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
"""By saver: the ids of the variables that were finite at one of its saves."""

_newest: list[str] = []


def last_finite() -> str | None:
    """The best checkpoint to resume from, of the series that this process saved last."""
    return _newest[-1] if _newest else None


def protect(saver: object, describe: Callable[[], Saving | None], save: Callable[[], T]) -> T:
    """Runs the program's own `save`, whose result and errors pass through."""
    protection = Protection(saver, describe)
    protection.check()
    return protection.record(save())


class Protection:
    """The two halves of `protect`, for a saver that has a better moment for the first."""

    def __init__(self, saver: object, describe: Callable[[], Saving | None]) -> None:
        self._saver = saver
        self._saving: Saving | None = None
        if options.current().keep_last_finite:
            with _guard():
                saving = describe()
                if saving:
                    self._written = files.modified(saving.path) if saving.path else None
                    self._series = _series.setdefault(_absolute(saving.series), _Series())
                self._saving = saving

    def would_lose(self, path: str) -> bool:
        """Whether writing to `path` destroys a checkpoint that may have to be kept."""
        return bool(self._saving) and any(save.path == path for save in self._series.saves or ())

    def check(self, run: weights.Run | None = None) -> None:
        """Judges the variables and keeps what is called for. `run` stands in for the Session's."""
        if self._saving:
            with _guard():
                self._series.before_save(self._saver, self._saving, run)

    def record(self, result: T) -> T:
        if self._saving:
            with _guard():
                path: object = result
                if self._saving.path:  # with save_best_only, most calls save nothing
                    is_new = files.modified(self._saving.path) != self._written
                    path = self._saving.path if is_new else None
                if isinstance(path, (str, bytes, os.PathLike)):
                    self._series.after_save(os.fsdecode(path).rstrip("/"))
        return result


class _Series:
    def __init__(self) -> None:
        self._grade = _SOUND
        self._masks = 0
        self.saves: list[_Save] | None = None
        """The newest that have finite weights, newest first; None before this process's first."""
        self._holds: dict[_Trouble, list[_Save] | None] = {}
        """None where the trouble came with a restart, and what was kept before that stands."""
        self._copies: dict[str, _Save] = {}
        """What this process has kept, by the path of the copy."""
        self._best: str | None = None
        self._named: _Save | None = None
        self._loss_began: float | None = None

    def before_save(self, saver: object, saving: Saving, run: weights.Run | None) -> None:
        self._grade = _BAD_WEIGHTS  # a save that cannot be judged is never kept as a finite one
        self._grade, culprit = self._judge(saver, saving, run)
        troubles = self._troubles(saving, culprit)
        self._holds = {t: held for t, held in self._holds.items() if t in troubles}
        if not self._holds:
            self._best = None
        new = [trouble for trouble in troubles if trouble not in self._holds]
        if not new:
            return
        earlier = self._earlier_saves(saving)
        for trouble in new:
            self._holds[trouble] = self._to_hold(trouble, earlier, saving)
        self._keep(saving)
        # The variables, if they are among the causes, and otherwise the most telling tag.
        cause = min((t for t in self._ranked() if t in new), key=lambda t: bool(t.tag))
        if self._best is None:
            is_bare = not cause.tag and None not in self._holds.values()
            if is_bare and ledger.is_news(kept.DIRECTORY, saving.series):
                ledger.say(f"{culprit}, with no finite checkpoint to keep.")
        # A metric that comes and goes would otherwise be named at every save.
        elif self._copies[self._best] != self._named and (
            not cause.tag or ledger.is_news(kept.DIRECTORY, saving.series, cause.tag)
        ):
            self._named = self._copies[self._best]
            ledger.say(f"{troubles[cause]}; kept the last finite checkpoint as {self._best}")

    def after_save(self, path: str) -> None:
        saves = [save for save in self.saves or () if save.path != path]
        if self._grade > _BAD_WEIGHTS:
            saves.insert(0, _Save(path, self._grade, time.time()))
        self.saves = saves[:_HELD_FOR_A_TAG]
        if self._best or self._grade == _SOUND:
            _newest[:] = [self._best if self._best and self._is_dying() else path]

    def _is_dying(self) -> bool:
        return any(not t.tag or roles.of(t.tag) == roles.LOSS for t in self._holds)

    def _judge(self, saver: object, saving: Saving, run: weights.Run | None) -> tuple[int, str]:
        """The save's grade, and what is wrong with it."""
        once_finite = _once_finite.setdefault(saver, set())
        found = weights.spoiled(saving.variables, saving.session, run)
        once_finite |= {*map(id, saving.variables)} - {id(each.variable) for each in found}
        # A mask has held -Inf from the start, as a best score so far may have held +Inf.
        bad = [
            variable
            for variable, nan, posinf in found
            if nan or id(variable) in once_finite or (posinf and variable.trainable)
        ]
        self._masks = len(found) - len(bad)
        if any(variable.trainable for variable in bad):
            return _BAD_WEIGHTS, "saving weights that are not finite"
        if bad:
            return _BAD_STATE, f"saving '{bad[0].name}', which is not finite"
        return _SOUND, ""

    def _troubles(self, saving: Saving, culprit: str) -> dict[_Trouble, str]:
        """Each with its description."""
        troubles = {
            _Trouble(run, tag, streak.began): f"'{tag}' is not finite{messages.place(streak.since)}"
            for (run, tag), streak in ledger.streaks().items()
        }
        self._loss_began = None if math.isfinite(saving.loss) else self._loss_began or time.time()
        if self._loss_began:
            troubles[_Trouble("", "loss", self._loss_began)] = "the loss is not finite"
        troubles.update({_Trouble(grade=grade): culprit for grade in range(self._grade, _SOUND)})
        return troubles

    def _earlier_saves(self, saving: Saving) -> list[_Save]:
        if self.saves is not None:
            return [save for save in self.saves if files.modified(save.path)]
        paths = (path.rstrip("/") for path in dict.fromkeys(saving.on_disk()))
        sound = (path for path in paths if files.is_sound(path, self._masks))
        newest = itertools.islice(sound, _HELD_FOR_A_TAG)
        return [_Save(path, _SOUND, files.modified(path) or 0) for path in newest]

    def _to_hold(self, trouble: _Trouble, saves: list[_Save], saving: Saving) -> list[_Save] | None:
        if not trouble.tag:
            return [save for save in saves if save.grade > trouble.grade][:1]
        if self.saves is None:
            # A job that is resumed dead must not put its last saves in place of the good ones.
            if saves and tf.io.gfile.exists(_directory(saves[0].path, saving)):
                return None
            return [save for save in saves if save.time < trouble.began]
        held = {each[0] for each in self._holds.values() if each}
        is_full = len(held) >= _MOST_HOLDS and roles.of(trouble.tag) != roles.LOSS
        return [] if is_full else saves

    def _ranked(self) -> list[_Trouble]:
        """The trouble that dates the run's end comes first.

        That is its loss. A tag beside a finite loss may be no more than an undefined metric.
        """
        # The last trials of a sweep in one process stay non-finite while the next one trains.
        latest = max((t for t in self._holds if t.run), key=lambda t: t.began, default=_Trouble())

        def rank(trouble: _Trouble) -> tuple[int, float]:
            if not trouble.tag:
                return 1, -trouble.grade
            if trouble.run and _home(trouble.run) != _home(latest.run):
                return 3, trouble.began
            logged = ledger.run_named(trouble.run).finite if trouble.run else ()
            has_loss = any(roles.of(tag) == roles.LOSS for tag in list(logged))
            is_telling = roles.of(trouble.tag) == roles.LOSS or not has_loss
            return (0, trouble.began) if is_telling else (2, -trouble.began)

        return sorted(self._holds, key=rank)

    def _keep(self, saving: Saving) -> None:
        """Brings the kept directory up to date."""
        ranked = [self._holds[trouble] for trouble in self._ranked()]
        defers = next((held for held in ranked if held != []), []) is None
        wanted: dict[str, _Save] = {}
        for save in (save for held in ranked for save in held or ()):
            target = os.path.join(_directory(save.path, saving), os.path.basename(save.path))
            is_theirs = defers and target not in self._copies and files.modified(target)
            # Its file may have been rotated away, or overwritten by a later save.
            is_there = self.saves is None or (save in self.saves and files.modified(save.path))
            if (is_there or self._copies.get(target) == save) and not is_theirs:
                wanted.setdefault(target, save)
        fresh = {t: save for t, save in wanted.items() if self._copies.get(t) != save}
        for target, save in fresh.items():
            files.copy([save.path, *saving.extras], os.path.dirname(target))
            self._copies[target] = save
        if not wanted or defers:
            return
        for target in self._copies.keys() - wanted.keys() if fresh else ():
            files.remove(target)
            del self._copies[target]
        self._best = next(iter(wanted))
        _newest[:] = [self._best]
        directory = os.path.dirname(self._best)
        files.list_in(directory, [os.path.basename(target) for target in wanted][::-1])
        _note(directory, {trouble.run for trouble, held in self._holds.items() if held})


def _directory(path: str, saving: Saving) -> str:
    return saving.keep_in or os.path.join(os.path.dirname(path), kept.DIRECTORY)


def _home(run: str) -> str:
    """Keras logs one fit as two runs."""
    return re.sub(r"[/\\](train|validation)$", "", run)


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _note(directory: str, runs: Iterable[str]) -> None:
    """Tells the report where to look, as checkpoints are often far from the logs."""
    directory = _absolute(directory)
    for run in map(_absolute, filter(None, runs)):
        if os.path.dirname(directory) == run or not tf.io.gfile.isdir(run):
            continue
        # A relative path still holds when a whole project is moved.
        is_near = "://" not in run + directory and run[:2] == directory[:2]
        line = (
            os.path.relpath(os.path.realpath(directory), os.path.realpath(run))
            if is_near
            else directory
        )
        path, lines = os.path.join(run, kept.NOTE), []
        if tf.io.gfile.exists(path):
            with tf.io.gfile.GFile(path) as file:
                lines = file.read().splitlines()
        if line not in lines:
            with tf.io.gfile.GFile(path, "w") as file:
                file.write("\n".join([*lines, line, ""]))


def _guard() -> guard:
    return guard(kept.DIRECTORY, "checkpoint", "the save itself goes ahead", lenient=True)
