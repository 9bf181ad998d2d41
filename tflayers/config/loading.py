"""Loads a config, and checks everything that needs no data and no TensorFlow."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from tflayers.compiler.build_plan import make_plan, make_plans
from tflayers.compiler.plan import Plan
from tflayers.compiler.recompute_scopes import check_recomputable
from tflayers.config.epoch_networks import EpochNetwork, Networks, extern_data_of
from tflayers.config.fine_tuning import fine_tuned, same_fine_tuning
from tflayers.config.implied_extern_data import implied_extern_data, note_implied
from tflayers.config.layer_errors import extern_data_errors, has_unrunnable, layer_errors
from tflayers.config.network_changes import turning_points
from tflayers.config.script import Script
from tflayers.config.settings import validation
from tflayers.config.settings.data import DataSettings
from tflayers.config.settings.fine_tuning import FineTuningSettings
from tflayers.config.settings.optimizers import Adam, Sgd
from tflayers.config.settings.schema import NetworkSettings, Settings
from tflayers.config.settings.tasks import TaskSettings
from tflayers.errors import Error, ErrorList, located, show, suggest
from tflayers.options import convert_option
from tflayers.users_code import run_users_code

FOLDER_CONFIG, FOLDER_WEIGHTS = "config.py", "weights"  # in a model folder

ConfigPaths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# How far loading looks ahead for errors in later networks.
_CHECKED_EPOCHS = 2000
_CHECKED_NETWORKS = 32
_CHECKED_FAILURES = 8
_KEPT_STAGES = _CHECKED_NETWORKS + 8

_OTHER_SETTINGS = [name for name in Settings.fields if name not in NetworkSettings.fields]


@dataclass(frozen=True, eq=False)
class Config:
    """Its network is the one after pretraining, or with `get_network` that of epoch 1."""

    path: str
    settings: Settings
    plan: Plan
    search_plan: Plan
    optimizer: Sgd | Adam
    datasets: Mapping[str, Any]  # name -> options, "train" included
    warnings: tuple[str, ...]
    names: Mapping[str, Any] = field(repr=False)  # all of its globals
    changes: Mapping[str, Any]  # for a stage: its network's `#config`, which the other fields include
    copy_param_mode: str  # how this network takes over the parameters of the epoch before
    _stages: _Stages = field(repr=False)

    def stage(self, epoch: int) -> Config:
        """The config with the network of that epoch. It is the same object for as long as nothing changes."""
        return self._stages.of_epoch(epoch)

    def stages(self) -> Iterator[Config]:
        """Itself, and each other one that loading has looked at. Planning them for search may find further errors."""
        yield self
        yield from map(self.stage, self._stages.checked_epochs)

    def is_pretraining(self, epoch: int) -> bool:
        return self._stages.networks is not None and 1 <= epoch <= self._stages.networks.pretrain_epochs

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Within this, the config's functions find `config`, and the stand-ins for RETURNN's modules."""
        return self._stages.script.active(self.changes)

    @property
    def overridden(self) -> Collection[str]:
        """The settings that the command line or keywords give, in place of the config's."""
        return self._stages.overridden

    def refuse_unread(self, keys: Iterable[str]) -> None:
        with located(self.path):
            (problems := ErrorList()).add(*map(validation.unknown_keyword, self._stages.unread(keys)))
            problems.raise_any()

    @property
    def script(self) -> Script:
        return self._stages.script

    @property
    def model(self) -> str:
        if not self.settings.model:
            raise Error(f"{self.path}: the setting 'model' is missing. Add one, such as model = \"runs/net\".")
        if not os.path.basename(self.settings.model):
            raise Error(f"{self.path}: the setting 'model' must end in a name for the files, as in \"runs/net\".")
        return os.fspath(self.settings.model)

    def dataset_of_task(self, setting: str) -> tuple[str, Any]:
        """Its name and its options. The setting holds either, or "config:" and an expression in the config's names."""
        given = vars(self.settings)[setting] or ("eval" if "eval" in self.datasets else "dev")
        if not isinstance(given, str):
            return setting, given
        if (text := given.removeprefix("config:")) in self.datasets:
            return text, self.datasets[text]
        with located(f"{self.path}: setting {setting!r}"):
            if text == given and not text.lstrip().startswith("{"):
                raise Error(f"there is no dataset {show(text)}. {suggest(text, self.datasets)}")
            return setting, run_users_code(show(text), lambda: eval(text, dict(self.names)))


def config_paths(given: ConfigPaths) -> list[str]:
    listed = given if isinstance(given, list | tuple) and given else [given]
    return [os.fspath(convert_option("path", one, str | os.PathLike[str], "argument")) for one in listed]


def load_config(
    path: ConfigPaths,
    overrides: Mapping[str, Any] | None = None,
    *,
    data_only: bool = False,
    further_checks: Callable[[Config, ErrorList], None] | None = None,
) -> Config:
    """Several files run one after the other. With `data_only`, only the datasets are read, and there is no plan.

    `further_checks` adds to the list of problems. The config that it gets has no plan if the network is among them.
    """
    paths = [os.path.join(one, FOLDER_CONFIG) if os.path.isdir(one) else one for one in config_paths(path)]
    return _Stages(" + ".join(paths), Script(paths, overrides or {})).load(overrides or {}, data_only, further_checks)


def config_from_settings(settings: Mapping[str, Any], *, data_only: bool = False) -> Config:
    """The config whose globals would be `settings`."""
    script = Script((), {})
    script.names.update(settings)
    return _Stages("settings", script).load({}, data_only, None)


class _NoPlan:
    """Also stands in while a config with a wrong network is checked for further errors."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a config that is loaded for its data alone has no plan, so no {name!r}")


class _Stages:
    """Makes a `Config` for each different network, and remembers it while it is recent or in use."""

    def __init__(self, path: str, script: Script) -> None:
        self.path, self.script = path, script
        self.networks: Networks | None = None
        self.overridden: Collection[str] = ()
        self.checked_epochs: list[int] = []
        self._names: dict[str, Any] = {}
        self._no_extern_data: list[str] = []  # why the datasets do not tell it
        self._made = WeakKeyDictionary[Config, EpochNetwork]()
        self._by_epoch = WeakValueDictionary[int, Config]()
        self._recent = deque[Config](maxlen=_KEPT_STAGES)

    def load(
        self, overrides: Mapping[str, Any], data_only: bool, further_checks: Callable[[Config, ErrorList], None] | None
    ) -> Config:
        problems, self.overridden = ErrorList(), frozenset(overrides)
        with located(self.path), self.script.active({}):
            has_run = self.script.run(problems)
            self._names = dict(self.script.names)
            if has_run and not data_only:
                try:
                    self._names |= implied_extern_data(self._names)
                except Error as error:
                    self._no_extern_data = [f"'extern_data' cannot be told from {error}"]
            notes = self._notes(overrides)
            if not has_run:
                problems.add(*validation.refused(self._names), *self.script.unsupported_in_functions())
            elif data_only:
                config = self._for_data(problems)
            else:
                self._config = config = self._main(problems, notes)
                notes += self._unsupported(config, problems)
                notes += [] if problems.errors else validation.idle_settings(config.settings)
                self._made = WeakKeyDictionary(
                    {made: network for made, network in self._made.items() if made is config}
                )
                self._recent.clear()
                if further_checks:
                    further_checks(config, problems)
            if self._names.get("extern_data") is not self.script.names.get("extern_data"):
                note_implied(self._names["extern_data"], problems)
            problems.raise_any()
        self._config = replace(config, warnings=tuple(f"{self.path}: {note}" for note in dict.fromkeys(notes)))
        self._made = WeakKeyDictionary(
            {self._config if made is config else made: network for made, network in self._made.items()}
        )
        self._by_epoch.clear()
        return self._config

    def of_epoch(self, epoch: int) -> Config:
        if self.networks is None:
            return self._config
        epoch = max(1, min(epoch, self.networks.last_change or epoch))
        if (stage := self._by_epoch.get(epoch)) is None:
            problems = ErrorList()
            with located(f"{self.path}: epoch {epoch}"), self.script.active({}):
                stage = self._stage(self.networks.of_epoch(epoch), problems)
                problems.raise_any()
            self._by_epoch[epoch] = stage
        return stage

    def _notes(self, overrides: Mapping[str, Any]) -> list[str]:
        notes = validation.near_misses(self._names, {*self.script.own_variables(), *overrides})
        return [*notes, *map(validation.idle_override, self.unread(overrides)), *validation.skipped(self._names)]

    def unread(self, keys: Iterable[str]) -> list[str]:
        """Those that are no settings, and that the config cannot notice."""
        return [key for key in keys if key not in validation.KNOWN and not self.script.can_see(key)]

    def _for_data(self, problems: ErrorList) -> Config:
        files = "model learning_rate_file log tf_log_dir preload_from_files import_model_train_epoch1".split()
        only = {*DataSettings.fields, *TaskSettings.fields, *files, "random_seed", "extern_data"}
        return self._made_of(validation.read_settings(self._names, problems, only), None, problems)

    def _main(self, problems: ErrorList, notes: Sequence[str]) -> Config:
        """The config as it is loaded. The later stages are checked too."""
        settings = validation.read_settings(self._names, problems)
        problems.add(
            *validation.refused(self._names), *validation.missing(self._names, [*notes, *self._no_extern_data])
        )
        network = EpochNetwork(settings.network, {}, "ifpossible")
        with problems.collecting():
            has_model = settings.get_model is not None and (settings.extern_data or settings.num_outputs)
            if settings.network is not None or settings.get_network is not None or has_model:
                networks = Networks(settings, self._names)
                network = replace(networks.of_epoch(networks.last_change or 1), changes={})
                self.networks = networks
        config = self._stage(network, problems)
        self._check_ahead(settings.num_epochs, problems)
        return config

    def _check_ahead(self, num_epochs: int | None, problems: ErrorList) -> None:
        if (networks := self.networks) is None:
            return

        def network_or_failure(epoch: int) -> EpochNetwork | ErrorList:
            with (failure := ErrorList()).collecting():
                return networks.of_epoch(epoch)
            return failure

        def alike(a: EpochNetwork | ErrorList, b: EpochNetwork | ErrorList) -> bool:
            return isinstance(a, EpochNetwork) and isinstance(b, EpochNetwork) and a.is_like(b)

        last = min(num_epochs or networks.last_change or 1, networks.last_checked or _CHECKED_EPOCHS, _CHECKED_EPOCHS)
        seen, failures = set(problems.errors), 0
        for epoch, network in turning_points(network_or_failure, last, alike):
            found = network if isinstance(network, ErrorList) else ErrorList()
            if isinstance(network, EpochNetwork):
                self._stage(network, found, with_search=False)
                self.checked_epochs.append(epoch)
            new = {text: error for text, error in found.errors.items() if text not in seen}
            problems.add(*(one if networks.last_change == 1 else one.at(f"epoch {epoch}") for one in new.values()))
            seen.update(new)
            failures += bool(found.errors or not self._made)
            if found is network or failures >= _CHECKED_FAILURES or len(self.checked_epochs) > _CHECKED_NETWORKS:
                return

    def _unsupported(self, config: Config, problems: ErrorList) -> list[str]:
        """What training needs and cannot have is a problem. The rest is returned, for warnings."""
        settings, scan = config.settings, self.script.unsupported_in
        plans = [stage.plan for stage in self._made]
        needed = [node.layer for plan in plans for node in plan.nodes if node.path in plan.layers]
        problems.add(*scan([*needed, *(vars(settings)[name] for name in _OTHER_SETTINGS)]))
        has_plan = isinstance(config.plan, Plan)
        cannot_run = []
        if has_plan and (problems.errors or has_unrunnable(config.plan) or has_unrunnable(config.search_plan)):
            cannot_run = layer_errors(settings.network, settings.extern_data, settings.target)
        in_functions = [*scan([settings.network]), *self.script.unsupported_in_functions()]
        if problems.errors:
            problems.add(*cannot_run, *in_functions)
            return []
        notes = config.plan.warnings
        unsaid = [text for text in map(str, cannot_run) if not any(note.startswith(text) for note in notes)]
        return [*notes, *unsaid, *(f"{text} (Training does not need it.)" for text in in_functions)]

    def _stage(self, network: EpochNetwork, problems: ErrorList, *, with_search: bool = True) -> Config:
        """The config with that network. One without search is planned in half the time, but only serves to check."""
        if known := next((config for config, other in self._newest_first() if other.is_like(network)), None):
            return known
        own = ErrorList()
        names = self._names | dict(network.changes)
        own.add(*validation.refused_changes(network.changes, self._names), *validation.refused(names))
        names["network"] = network.layers
        with own.collecting():
            names["extern_data"] = extern_data_of(validation.read_settings(names, ErrorList()))
        config = self._made_of(validation.read_settings(names, own), network, own, with_search)
        if isinstance(config.plan, Plan) and not own.errors:
            self._made[config] = network
            self._recent.append(config)
        problems.take(own)
        return config

    def _newest_first(self) -> list[tuple[Config, EpochNetwork]]:
        return list(self._made.items())[::-1]

    def _made_of(
        self, settings: Settings, network: EpochNetwork | None, problems: ErrorList, with_search: bool = False
    ) -> Config:
        datasets, optimizer = validation.read_datasets(settings, problems), cast(Any, Sgd())
        with problems.collecting():
            optimizer = settings.chosen_optimizer()
        plans = network and self._plans(settings, network, problems, with_search)
        if plans and settings.recompute_activations:
            with problems.collecting():
                check_recomputable(plans[0])
        plan, search_plan = plans or (cast(Plan, _NoPlan()),) * 2
        changes, mode = (network.changes, network.copy_param_mode) if network else ({}, "ifpossible")
        names = self._names | dict(changes)
        return Config(self.path, settings, plan, search_plan, optimizer, datasets, (), names, changes, mode, self)

    def _plans(
        self, settings: Settings, network: EpochNetwork, problems: ErrorList, with_search: bool
    ) -> tuple[Plan, Plan] | None:
        for config, other in self._newest_first():
            is_like = replace(network, changes=other.changes, copy_param_mode=other.copy_param_mode).is_like(other)
            if is_like and same_fine_tuning(config.settings, settings):
                return config.plan, config.search_plan
        if (plans := self._inferred(settings, problems, with_search)) is not None:
            with problems.collecting():
                strict = not self._made or any(name in network.changes for name in FineTuningSettings.fields)
                return fine_tuned(plans, settings, strict=strict)
        return plans

    def _inferred(self, settings: Settings, problems: ErrorList, with_search: bool) -> tuple[Plan, Plan] | None:
        first = None
        try:
            if settings.network is not None and settings.extern_data is not None:
                given = settings.network, settings.extern_data, settings.behavior_version
                task = settings.task if self.script.has_asked("task") else None
                if with_search:
                    return make_plans(*given, settings.target, task)
                plan = make_plan(*given, search=task == "search", default_target=settings.target)
                return plan, plan
        except Error as error:
            first = error
        problems.add(*extern_data_errors(settings.extern_data))
        if settings.network is not None:
            problems.add(*layer_errors(settings.network, settings.extern_data, settings.target, first))
        return None
