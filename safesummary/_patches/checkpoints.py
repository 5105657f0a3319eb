"""Keeps the checkpoints from before a run went wrong out of reach of its later saves.

Each *trouble* is noticed at the first save after it began, and holds the checkpoints from before
it for as long as it lasts. A trouble is a logged tag or a variable that is not finite, or
weights that have blown up.
"""

from __future__ import annotations

import itertools
import math
import os
import time
import weakref
from typing import TYPE_CHECKING, Callable, Hashable, NamedTuple, Sequence, TypeVar

from .._core import blowup, kept, ledger, messages, options, paths, roles
from .._core.guard import guard
from .._tf import v1
from .._tf.training import variables
from .._tf.training.private_state import Variable
from . import checkpoint_files as files
from . import checkpoint_notes as notes
from . import weights

if TYPE_CHECKING:
    from .._watch.decide.monitor import Course

T = TypeVar("T")

_BAD_WEIGHTS, _BLOWN_UP, _BAD_STATE, _SOUND = range(4)
"""The grades of a save. State is what is not trainable: statistics and optimizer slots."""

_VERDICTS = {_BAD_WEIGHTS: kept.NOT_FINITE, _BLOWN_UP: kept.BLOWN_UP, _BAD_STATE: kept.NOT_FINITE}

_HELD_FOR_A_TAG = 2
"""The newest save may be of the very step that was then logged as bad."""

_MOST_HOLDS = 3

_MOST_REMEMBERED = 20
"""Watch may date a blow-up to before several of the latest saves."""

_SETTLED = 1.1
"""Weights have settled if they grow by less than this factor between two saves."""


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
    aliases: Sequence[Hashable] = ()
    """Other keys of its series, for a program that gives each checkpoint a new prefix."""


class _Save(NamedTuple):
    path: str
    grade: int
    time: float
    bad_state: str = ""
    """The name of a variable in it that is not finite."""
    updates: int = 0
    """How many watch had seen by then."""


class _Trouble(NamedTuple):
    run: str = ""
    tag: str = ""
    began: float = 0.0
    grade: int = _SOUND
    """Less than that for a trouble with variables, which has no tag."""


_series: dict[Hashable, _Series] = {}
_once_finite: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
"""By saver: the ids of the variables that were finite at one of its saves."""

_newest: list[str] = []


def last_finite() -> str | None:
    """The best checkpoint to resume from, of the series that this process saved last."""
    return _newest[-1] if _newest else None


def protect(saver: object, plan_saving: Callable[[], Saving | None], save: Callable[[], T]) -> T:
    """Runs the program's own `save`, whose result and errors pass through."""
    protection = Protection(saver, plan_saving)
    protection.check()
    return protection.record(save())


class Protection:
    """The two halves of `protect`, for a saver that has a better moment for the first."""

    def __init__(self, saver: object, plan_saving: Callable[[], Saving | None]) -> None:
        self._saver = saver
        self._saving: Saving | None = None
        if options.current().keep_last_finite:
            with _guard():
                saving = plan_saving()
                if saving:
                    self._written = files.modified(saving.path) if saving.path else None
                    self._series = _series_of(saving)
                self._saving = saving

    def would_lose(self, path: str) -> bool:
        """Whether writing to `path` destroys a checkpoint that may have to be kept."""
        newest = (self._series.saves or [])[:_HELD_FOR_A_TAG] if self._saving else []
        return any(save.path == path for save in newest)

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


def _series_of(saving: Saving) -> _Series:
    keys = [paths.absolute(saving.series), *saving.aliases]
    series = next((_series[key] for key in keys if key in _series), _Series(saving.series))
    _series.update(dict.fromkeys(keys, series))
    return series


class _Growth:
    """The size of the weights from save to save."""

    def __init__(self) -> None:
        self._sound: list[float] = []
        self._last = 0.0
        self._has_settled = False
        self.has_blown_up = False

    def judge(self, size: float, course: Course | None) -> bool:
        """Weights that leap and then settle, as they do to fit unscaled targets, are sound.

        Watch has seen every update, so its `course` can show a blow-up that the saves do not.
        """
        is_seen = course is not None and course.blown_up_since is not None
        has_overflowed = is_seen and course is not None and course.has_finding
        has_settled = self.has_blown_up and size < min(_SETTLED * self._last, blowup.HUGE)
        if has_settled and not (has_overflowed or ledger.streaks()):
            self._sound.clear()
            self._has_settled = True
        is_seen = has_overflowed or (is_seen and not self._has_settled)
        self.has_blown_up = is_seen or blowup.has_blown_up(size, self._sound)
        return self.has_blown_up

    def record(self, size: float) -> None:
        self._last = size
        if not self.has_blown_up:
            self._sound.append(size)


class _Series:
    def __init__(self, name: str) -> None:
        self._name = name
        self._grade = _SOUND
        self._size: float | None = None
        """That of the weights which are being saved; None if they could not be judged."""
        self._growth = _Growth()
        self._condemned: set[str] = set()
        """The paths at which this process has put a verdict against a checkpoint."""
        self._masks = 0
        self._bad_state = ""
        self._course: Course | None = None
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
        # A save that cannot be judged is never kept as a finite one.
        self._grade = _BAD_WEIGHTS
        self._size = None
        self._course = _course_by_watch(saving)
        self._grade, culprit = self._judge(saver, saving, run)
        if self._grade <= _BLOWN_UP and self._course and self._course.blown_up_since is not None:
            self._condemn_since(self._course.blown_up_since)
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
        # Large weights alone may be healthy, so they have no description and are not announced.
        causes = [trouble for trouble in self._ranked() if trouble in new and troubles[trouble]]
        if causes:
            cause = min(causes, key=lambda trouble: bool(trouble.tag))
            self._announce(cause, troubles[cause])

    def after_save(self, path: str) -> None:
        saves = [save for save in self.saves or () if save.path != path]
        if self._grade > _BAD_WEIGHTS:
            updates = self._course.updates if self._course else 0
            saves.insert(0, _Save(path, self._grade, time.time(), self._bad_state, updates))
        self.saves = saves[:_MOST_REMEMBERED]
        if self._best or self._grade == _SOUND:
            _newest[:] = self._finite_best() if self._best and self._is_dying() else [path]
        if self._size is not None:
            if self._grade > _BAD_WEIGHTS:
                self._growth.record(self._size)
            self._put_verdict(path, self._grade)

    def _condemn_since(self, update: int) -> None:
        """A blow-up is seen only once it is far along, so earlier saves may be a part of it."""
        for index, save in enumerate(self.saves or ()):
            if self.saves and save.updates >= update and save.grade > _BLOWN_UP:
                self.saves[index] = save._replace(grade=_BLOWN_UP)
                self._put_verdict(save.path, _BLOWN_UP)

    def _announce(self, cause: _Trouble, description: str) -> None:
        if self._best is None:
            is_bare = not cause.tag and None not in self._holds.values()
            if is_bare and ledger.is_first_time(kept.DIRECTORY, self._name):
                ledger.say(f"{description}, with no finite checkpoint to keep.")
            return
        best = self._copies[self._best]
        # A metric that comes and goes would otherwise be named at every save.
        if self._named == best or (
            cause.tag and not ledger.is_first_time(kept.DIRECTORY, self._name, cause.tag)
        ):
            return
        self._named = best
        if best.bad_state:
            which = f"the last checkpoint with finite weights, in which '{best.bad_state}' is not,"
        elif best.grade == _BLOWN_UP:
            which = "the last finite checkpoint, whose weights have already blown up,"
        elif self._growth.has_blown_up:
            which = "the last checkpoint from before the blow-up"
        else:
            which = "the last finite checkpoint"
        ledger.say(f"{description}; kept {which} as {self._best}")

    def _put_verdict(self, path: str, grade: int) -> None:
        """A sound checkpoint needs one only where it takes the place of an unsound one."""
        if grade in _VERDICTS or path in self._condemned:
            notes.put_verdict(path, _VERDICTS.get(grade, kept.SOUND))
            (self._condemned.add if grade in _VERDICTS else self._condemned.discard)(path)

    def _finite_best(self) -> list[str]:
        return [self._best] if self._best and not self._copies[self._best].bad_state else []

    def _is_dying(self) -> bool:
        return any(not t.tag or roles.of(t.tag) == roles.LOSS for t in self._holds)

    def _judge(self, saver: object, saving: Saving, run: weights.Run | None) -> tuple[int, str]:
        """The save's grade, and what is wrong with it."""
        once_finite = _once_finite.setdefault(saver, set())
        found, self._size = weights.inspect(saving.variables, saving.session, run)
        not_finite = {id(candidate.variable) for candidate in found}
        once_finite |= {*map(id, saving.variables)} - not_finite
        # A mask has held -Inf from the start, as a best score so far may have held +Inf.
        bad = [
            variable
            for variable, nan, posinf in found
            if nan or id(variable) in once_finite or (posinf and variable.trainable)
        ]
        self._masks = len(found) - len(bad)
        if any(variable.trainable for variable in bad):
            return _BAD_WEIGHTS, "saving weights that are not finite"
        self._bad_state = bad[0].name if bad else ""
        if self._growth.judge(self._size, self._course):
            return _BLOWN_UP, ""
        if bad:
            return _BAD_STATE, f"saving '{bad[0].name}', which is not finite"
        return _SOUND, ""

    def _troubles(self, saving: Saving, culprit: str) -> dict[_Trouble, str]:
        """Each with its description."""
        troubles = {
            _Trouble(run, tag, streak.began): (
                f"'{tag}' is not finite{messages.place(tag, streak.since)}"
            )
            for (run, tag), streak in ledger.streaks().items()
        }
        self._loss_began = None if math.isfinite(saving.loss) else self._loss_began or time.time()
        if self._loss_began:
            troubles[_Trouble("", "loss", self._loss_began)] = "the loss is not finite"
        if options.current().bad_update == "skip" and ledger.status().skipped_updates:
            troubles = {}  # what is logged of a skipped batch says nothing about the variables
        troubles.update({_Trouble(grade=grade): culprit for grade in range(self._grade, _SOUND)})
        return troubles

    def _earlier_saves(self, saving: Saving) -> list[_Save]:
        if self.saves is not None:
            return [save for save in self.saves if files.modified(save.path)]
        listed = (path.rstrip("/") for path in dict.fromkeys(saving.on_disk()))
        sound = (path for path in listed if files.is_sound(path, self._masks))
        newest = itertools.islice(sound, _HELD_FOR_A_TAG)
        grades = {path: _BLOWN_UP if notes.has_blown_up(path) else _SOUND for path in newest}
        return [_Save(path, grade, files.modified(path) or 0) for path, grade in grades.items()]

    def _to_hold(self, trouble: _Trouble, saves: list[_Save], saving: Saving) -> list[_Save] | None:
        if not trouble.tag:
            if saves and saves[0].grade == _BLOWN_UP and self._resumes_dead(saves, saving):
                return None
            return [save for save in saves if save.grade > trouble.grade][:1]
        if self._resumes_dead(saves, saving):
            return None
        if self.saves is None:
            return [save for save in saves if save.time < trouble.began]
        held = {hold[0] for hold in self._holds.values() if hold}
        is_full = len(held) >= _MOST_HOLDS and roles.of(trouble.tag) != roles.LOSS
        return [] if is_full else saves[:_HELD_FOR_A_TAG]

    def _resumes_dead(self, saves: list[_Save], saving: Saving) -> bool:
        """A job that is resumed dead must not put its last saves in place of the good ones."""
        if self.saves is not None or not saves:
            return False
        return notes.holds_checkpoints(_directory(saves[0].path, saving))

    def _ranked(self) -> list[_Trouble]:
        """The trouble that dates the run's end comes first.

        That is its loss. A tag beside a finite loss may be no more than an undefined metric.
        """
        # The last trials of a sweep in one process stay non-finite while the next one trains.
        latest = max((t for t in self._holds if t.run), key=lambda t: t.began, default=_Trouble())

        def rank(trouble: _Trouble) -> tuple[int, float]:
            if not trouble.tag:
                return 1, -trouble.grade
            if trouble.run and paths.home(trouble.run) != paths.home(latest.run):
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
            self._put_verdict(target, save.grade)
        if not wanted or defers:
            return
        for target in self._copies.keys() - wanted.keys() if fresh else ():
            files.remove(target)
            del self._copies[target]
        best_first = sorted(wanted, key=lambda target: wanted[target].grade == _BLOWN_UP)
        self._best = best_first[0]
        _newest[:] = self._finite_best()
        directory = os.path.dirname(self._best)
        files.list_in(directory, [os.path.basename(target) for target in best_first][::-1])
        notes.point_to(directory, {trouble.run for trouble, held in self._holds.items() if held})


def _course_by_watch(saving: Saving) -> Course | None:
    if not options.current().watch:
        return None
    from .._watch import watcher

    return watcher.course_of({key for v in saving.variables for key in variables.identities(v)})


def _directory(path: str, saving: Saving) -> str:
    return saving.keep_in or os.path.join(os.path.dirname(path), kept.DIRECTORY)


def _guard() -> guard:
    return guard(kept.DIRECTORY, "checkpoint", "the save itself goes ahead", lenient=True)
