"""The learning rate of each epoch: given by the config, or chosen by a control from the scores so far."""

from __future__ import annotations

import contextlib
import math
from statistics import fmean

from tflayers.checkpoints.history import History
from tflayers.checkpoints.score_names import find_key, measure_of
from tflayers.compiler.build_plan import warn_all
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.config.settings.schema import Settings
from tflayers.errors import Error, ErrorList, located, show, suggest
from tflayers.reporting.display import Display
from tflayers.training.dynamic_learning_rate import DynamicLearningRate


def add_schedule_errors(config: Config, problems: ErrorList) -> None:
    """The errors that need neither the model's files nor TensorFlow."""
    settings = config.settings
    if settings.dynamic_learning_rate:
        with problems.collecting():
            DynamicLearningRate(settings.dynamic_learning_rate)
    if settings.learning_rate_control != "constant" and "train" in config.datasets and isinstance(config.plan, Plan):
        with problems.collecting("setting 'learning_rate_control_error_measure'"):
            _check_measures(config)


def _measures(config: Config) -> tuple[str, ...]:
    given = config.settings.learning_rate_control_error_measure or ()
    return (given,) if isinstance(given, str) else given


def _check_measures(config: Config) -> None:
    if not (names := _measures(config)):
        return
    plans = [config.plan]
    with contextlib.suppress(Error):  # that network's errors are reported elsewhere
        plans.append(config.stage(config.settings.num_epochs or 1).plan)
    layers = {objective.path for plan in plans for objective in plan.objectives}
    # One loss answers to RETURNN's usual name, whatever its layer is called.
    endings = ["", *(f"_{layer}" for layer in layers | ({"output"} if len(layers) == 1 else set()))]
    known = [f"{name}_{kind}{end}" for name in config.datasets for kind in ("score", "error") for end in endings]
    if not any(find_key(known, name.removesuffix(":exp")) for name in names):
        raise Error(f"no epoch will have the score {show(names[0])}. {suggest(names[0], known)}")


class LearningRateSchedule:
    def __init__(self, config: Config, history: History) -> None:
        with located(config.path):
            add_schedule_errors(config, problems := ErrorList())
            problems.raise_any()
        self._config, self._settings, self._history = config, config.settings, history
        self._dynamic = DynamicLearningRate(function) if (function := config.settings.dynamic_learning_rate) else None
        self._running: tuple[int, float] | None = None
        control = self._settings.learning_rate_control
        if self._dynamic and control != "constant" and "learning_rate" not in self._dynamic.taken:
            warn_all([f"the control {control!r} has no effect, because dynamic_learning_rate takes no 'learning_rate'"])
        last = history.last_epoch
        self._restart: tuple[int, float] | None = None
        with located(config.path):
            self._follow_setting()
            lr = self.lr_of_epoch(last + 1)
        if last and self._fixed_lr(last + 1) is None and history.scores.get(last, {}).get("learning_rate") is None:
            where = self._settings.learning_rate_file or history.path
            warn_all([f"{where} has no learning rate for epoch {last}, so the control goes on from {lr:g}"])

    def _follow_setting(self) -> None:
        """A control goes on from the last epoch's learning rate, unless the user has changed `learning_rate` since.

        The config's value and the command line's are noted apart, so that leaving out an override asks for nothing.
        """
        history, config, lr = self._history, self._config, self._settings.learning_rate
        epoch = history.last_epoch + 1
        history.changes[epoch] = {"model": 1} if history.changes.get(epoch, {}).get("model") else {}
        noted = [change for _, change in sorted(history.changes.items()) if "learning_rate" in change]
        if lr is None or epoch > (self._settings.num_epochs or 0):
            return
        own = config.script.own_values.get("learning_rate", lr)
        own = own if isinstance(own, int | float) else lr
        first = history.scores.get(1, {}).get("learning_rate") if self._fixed_lr(1) == lr else None
        before = noted[-1] if noted else {"learning_rate": own if first is None else first}
        now = {"learning_rate": own} | ({"override": lr} if "learning_rate" in config.overridden else {})
        if "override" in now:
            is_new = lr != before.get("override", before["learning_rate"])
        else:
            is_new = lr != before["learning_rate"]
        if not noted or any(before.get(name) != now.get(name) for name in ("learning_rate", "override")):
            history.note_change(**now)
        if epoch == 1 or not is_new:
            return
        if self._fixed_lr(epoch) is None:
            self._restart = epoch, lr
            Display().say(f"learning_rate has changed, so the control goes on from {lr:g}.")
        elif (fixed := self._fixed_lr(epoch)) != lr:
            others = "'learning_rates', pretraining, '#config' or the learning_rate_file"
            warn_all([f"learning_rate is now {lr:g}, but {others} gives epoch {epoch} the learning rate {fixed:g}"])

    def lr_of_epoch(self, epoch: int) -> float:
        """It follows from the settings and from the scores of the earlier epochs."""
        if (fixed := self._fixed_lr(epoch)) is not None:
            return fixed
        lrs: dict[int, float] = {}
        for one in range(1, epoch + 1):
            lr = self._history.scores.get(one, {}).get("learning_rate") if one < epoch else None
            lr = self._fixed_lr(one) if lr is None else lr
            lrs[one] = self._controlled(one, lrs) if lr is None else lr
        return lrs[epoch]

    def lr_of_step(self, epoch: int, step: int, epoch_continuous: float) -> float:
        """`step` counts from 0, over all epochs."""
        if self._running is None or self._running[0] != epoch:
            self._running = epoch, self.lr_of_epoch(epoch)
        lr = self._running[1]
        if self._dynamic is not None:
            with located(self._config.path):
                lr = self._dynamic(step, lr, epoch, epoch_continuous)
        return lr * _warmup_and_decay(self._settings, step, epoch_continuous)

    @property
    def follows_progress(self) -> bool:
        is_named = self._dynamic is not None and "epoch_continuous" in self._dynamic.named
        return is_named or self._settings.learning_rate_schedule in ("linear", "cosine")

    def _fixed_lr(self, epoch: int) -> float | None:
        """The learning rate that the config fixes for that epoch, or None where the control decides."""
        config, settings, given = self._config, self._settings, self._settings.given_learning_rates()
        if "learning_rate" in (stage := config.stage(epoch)).changes:
            return stage.settings.learning_rate
        if not settings.use_learning_rate_control_always:
            if config.is_pretraining(epoch):
                own = settings.pretrain_learning_rate
                return self._base_lr(epoch) if own is None else own
            if epoch > 1 and config.is_pretraining(epoch - 1):
                return self._base_lr(epoch)
        if epoch in given or epoch == 1 or settings.learning_rate_control == "constant":
            unset = settings.learning_rate is None and epoch < min(given, default=math.inf)
            return 1.0 if unset and self._dynamic else settings.given_lr(epoch)
        if self._restart and self._restart[0] == epoch:
            return self._restart[1]
        return self._history.planned_learning_rates.get(epoch)

    def _base_lr(self, epoch: int) -> float:
        lr = self._settings.learning_rate
        return self._settings.given_lr(epoch) if lr is None else lr

    def _controlled(self, epoch: int, lrs: dict[int, float]) -> float:
        settings, lr = self._settings, lrs[epoch - 1]
        held = range(epoch - settings.learning_rate_control_min_num_epochs_per_new_lr, epoch)
        if any(lrs.get(one) != lr for one in held):
            return lr
        factor = self._factor(epoch, lrs)
        return max(lr * factor, settings.min_learning_rate if factor < 1 else 0.0)

    def _factor(self, epoch: int, lrs: dict[int, float]) -> float:
        settings, window = self._settings, 1
        absolute = settings.learning_rate_control == "newbob_abs"
        too_little = enough = settings.newbob_error_threshold if absolute else settings.newbob_relative_error_threshold
        if settings.learning_rate_control == "newbob_multi_epoch":
            window = settings.newbob_multi_num_epochs
            if settings.newbob_relative_error_grow_threshold is not None:
                enough = settings.newbob_relative_error_grow_threshold
            if (epoch - 1) % (settings.newbob_multi_update_interval or window):
                return 1.0
        changes = [self._change(one, lrs[one], absolute) for one in range(max(epoch - window, 2), epoch)]
        known = [change for change in changes if change is not None]
        if not changes or len(known) < len(changes):
            return 1.0
        if (change := fmean(known)) > too_little:
            return settings.learning_rate_decay or settings.newbob_learning_rate_decay or 0.5
        if change < enough or settings.learning_rate_control != "newbob_multi_epoch":
            return settings.learning_rate_growth or settings.newbob_learning_rate_growth or 1.0
        return 1.0

    def _change(self, epoch: int, lr: float, absolute: bool) -> float | None:
        """The score's change since the epoch before. None if either has no finite score."""
        settings, names = self._settings, _measures(self._config)
        old, new = (measure_of(self._history.scores.get(one, {}), names) for one in (epoch - 1, epoch))
        if old is None or new is None or not math.isfinite(new - old):
            return None
        if absolute:
            return new - old
        change = (new - old) / max(abs(old if settings.newbob_relative_error_div_by_old else new), 1e-30)
        if settings.learning_rate_control_relative_error_relative_lr and lr > 0:
            change /= lr / (settings.learning_rate or 1.0)
        return change


def _warmup_and_decay(settings: Settings, step: int, epochs_done: float) -> float:
    """A factor on the learning rate."""
    warmup, done = max(settings.warmup_steps, 1), epochs_done / (settings.num_epochs or math.inf)
    decay = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "inverse_sqrt": math.sqrt(min(warmup / (step + 1), 1)),
    }
    return min((step + 1) / warmup, 1) * decay[settings.learning_rate_schedule]
