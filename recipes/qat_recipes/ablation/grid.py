"""A study as its author writes it, and the variants that its grid stands for."""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from qat import Cast
from qat.rules import Rules, rules_to_dict
from qat.spec import FIELDS, ROLES, Spec
from qat.utils import integer, known_keys, one_of, read_values
from qat_recipes.run.config import recipe_of, resolve, with_underscores
from qat_recipes.tasks import Settings
from qat_recipes.tasks.registry import built_in_settings, task_class
from qat_recipes.tasks.runtimes import served_rules, served_spec

FLOAT = "float"
MAX_CELLS = 10_000
_CAST_FIELDS = [f.name for f in dataclasses.fields(Cast)]


class Variant(NamedTuple):
    """One point of the grid. A float model has no spec, and labels only for its training."""

    labels: dict[str, str]
    spec: Spec | None
    rules: Rules
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        labels = [f"{axis}={label}" for axis, label in self.labels.items()]
        return ", ".join([FLOAT, *labels] if self.spec is None else labels)


@dataclass(frozen=True)
class Study:
    """A grid over specs.

    Attributes:
        grid: Each axis with its values, as a list or as a mapping from names to values. An axis
            is `spec`, `rules`, a `Spec` field, a `Cast` field (which moves input and weight
            together), `role.field`, `role+role.field`, or a training setting.
        name: The report's title.
        spec: The spec that the axes change.
        rules: The rules of every variant, unless they are an axis.
        seeds: Each variant runs once with each.
        train: Whether each variant is trained, and not only cast.
        baseline: "float", for the float model with the same training; or one variant's labels.
        exclude: Sets of labels. A variant that has all those of a set is left out.
        run: For `qat ablate`, the settings of `qat train`.
        rank_by: For `qat ablate`: loss, kl, agreement, worst_window, worse_windows, recovery, one
            of the task's metrics, or task/metric for one of `run.harness_tasks`.
        rank_on: The held-out set to rank on. By default, the mean over them all.
    """

    grid: Mapping[str, Any]
    name: str = "Ablation study"
    spec: Any = "mxfp4"
    rules: Any = None
    seeds: Any = (0,)
    train: bool = False
    baseline: Any = FLOAT
    exclude: Any = ()
    run: Mapping[str, Any] = field(default_factory=dict)
    rank_by: str = "loss"
    rank_on: str | None = None

    def __post_init__(self) -> None:
        for name, kinds, wanted in (
            ("grid", Mapping, "a mapping from axes to values"),
            ("run", Mapping, "a mapping of settings"),
            ("seeds", list | tuple, "a list"),
            ("exclude", list | tuple, "a list of mappings"),
            ("train", bool, "true or false"),
            ("rank_by", str, "a figure's name"),
            ("rank_on", str | None, "a held-out set's name"),
        ):
            if not isinstance(getattr(self, name), kinds):
                raise TypeError(f"{name} must be {wanted}; got {getattr(self, name)!r}")
        seeds = [integer("each seed", seed, 0, 2**32 - 1) for seed in self.seeds]
        if not self.grid or not seeds or len(set(seeds)) < len(seeds):
            raise ValueError("a study needs an axis in grid, and one or more different seeds")
        if misplaced := {"spec", "rules", "seed", "out", "control"} & set(self.run):
            raise ValueError(f"run cannot set {min(misplaced)}: the study does")
        if "checkpoint_every" in with_underscores(self.run):
            raise ValueError("run.checkpoint_every has no effect in a study, which saves no model")
        for name in ("eval_every", "eval_prompts"):
            if with_underscores(self.run).get(name):
                raise ValueError(f"run.{name} has no effect in a study, which shows only scores")
        if unshown := {"eval_every", "eval_prompts"} & set(with_underscores(self.run)):
            raise ValueError(
                f"run.{min(unshown)} has no effect in a study, which shows only scores"
            )

    @classmethod
    def from_dict(cls, values: Any) -> "Study":
        """The study with the fields in the mapping `values`."""
        given = known_keys("a study", values, [f.name for f in dataclasses.fields(cls)])
        return cls(given.pop("grid", {}), **given)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Study":
        """The study in the YAML or JSON file at `path`."""
        return cls.from_dict(read_values(path))

    def variants(self) -> list[Variant]:
        """The float models, then every point of the grid. One that cannot be built is an error."""
        axes = self.axes()
        if math.prod(map(len, axes.values())) * len(self.seeds) > MAX_CELLS:
            raise ValueError(f"the grid has more than {MAX_CELLS:,} cells; split the study")
        excluded = [self._selection("exclude", labels) for labels in self.exclude]
        variants = []
        for chosen in itertools.product(*axes.values()):
            labels = dict(zip(axes, chosen, strict=True))
            if not any(_matches(labels, selection) for selection in excluded):
                try:
                    variants.append(
                        self._variant(
                            labels, {axis: axes[axis][label] for axis, label in labels.items()}
                        )
                    )
                except (ValueError, TypeError) as error:
                    raise ValueError(
                        f"{Variant(labels, Spec(), {}, {}).name}: {error}; fix it, or list it "
                        "under exclude"
                    ) from None
        if not variants:
            raise ValueError("exclude leaves nothing of the grid")
        return [*{v.name: v for v in map(self._in_float, variants)}.values(), *variants]

    def baselines(self, variants: list[Variant]) -> list[int]:
        """For each of `variants`, the number of the one that it is compared with."""
        if isinstance(self.baseline, str):
            one_of("baseline", self.baseline, [FLOAT], also="a mapping from axes to labels")
            return self.floats(variants)
        selection = self._selection("baseline", self.baseline)
        found = [
            i
            for i, v in enumerate(variants)
            if v.spec is not None and _matches(v.labels, selection)
        ]
        if len(found) != 1:
            raise ValueError(f"baseline must pick one variant; {self.baseline} picks {len(found)}")
        return found * len(variants)

    def floats(self, variants: list[Variant]) -> list[int]:
        """For each of `variants`, the number of the float model with the same training."""
        floats = {v.name: number for number, v in enumerate(variants) if v.spec is None}
        return [floats[self._in_float(variant).name] for variant in variants]

    def settings_of(self, variant: Variant, seed: int) -> Settings:
        """The task's settings for one `variant` and `seed`."""
        config = resolve(with_underscores(self.run), variant.settings, {"seed": seed})
        rules = rules_to_dict(variant.rules)
        own_rules = self.rules is not None or "rules" in self.axes() or variant.spec is None
        spec = None if variant.spec is None else variant.spec.to_dict()
        return dataclasses.replace(
            config,
            spec=spec,
            rules=rules if own_rules or rules else config.rules,
            attention=None if spec is None else config.attention,
            kv_cache=None if spec is None else config.kv_cache,
            control=False,
        )

    def axes(self) -> dict[str, dict[str, Any]]:
        """Each axis with its values, by label."""
        axes = {}
        for axis, values in self.grid.items():
            if not isinstance(values, list | tuple | Mapping) or not values:
                raise ValueError(
                    f"the axis {axis} must be a list or a mapping, with a value; got {values!r}"
                )
            pairs = (
                values.items() if isinstance(values, Mapping) else zip(values, values, strict=True)
            )
            named = {_label(name): value for name, value in pairs}
            if len(named) < len(values) or _axis(axis, self._training_axes) in axes:
                raise ValueError(f"the axis {axis}, or one of its values, is given twice")
            axes[_axis(axis, self._training_axes)] = named
        if not self.train and (idle := set(axes) & set(self._training_axes)):
            raise ValueError(f"the axis {min(idle)} has no effect without train: true")
        for name in {"spec", "rules"} & axes.keys():
            if getattr(self, name) != getattr(Study, name):
                raise ValueError(
                    f"the study's {name} has no effect, as the axis {name} replaces it"
                )
        return axes

    @cached_property
    def _settings_classes(self) -> list[type[Settings]]:
        """Those of the study's task, and the built-in ones, whose names `train=` can also take."""
        return [task_class(recipe_of(self.run)).settings_class, *built_in_settings().values()]

    @property
    def _training_axes(self) -> list[str]:
        return list(dict.fromkeys(n for cls in self._settings_classes for n in cls.training_only))

    def _in_float(self, variant: Variant) -> Variant:
        """The float model with the same training."""
        qat_only = {name for cls in self._settings_classes for name in cls.qat_only}
        settings = {axis: v for axis, v in variant.settings.items() if axis not in qat_only}
        return Variant({axis: variant.labels[axis] for axis in settings}, None, {}, settings)

    def _selection(self, field: str, labels: Any) -> dict[str, set[str]]:
        axes, selection = self.axes(), {}
        for axis, given in known_keys(field, with_underscores(labels), axes).items():
            known = {label.lower(): label for label in axes[axis]}
            several = isinstance(given, list) and _label(given).lower() not in known
            names = [_label(value) for value in (given if several else [given])]
            selection[axis] = {known[one_of(f"{axis} in {field}", name, known)] for name in names}
        return selection

    def _variant(self, labels: dict[str, str], values: dict[str, Any]) -> Variant:
        runtime = self.run.get("runtime")
        spec = served_spec(values.get("spec", self.spec), runtime)
        whole: dict[str, Any] = {}
        changes: dict[str, dict[str, Any]] = {}
        roles_of: dict[str, list[str]] = {}
        for axis, value in values.items():
            roles, _, name = axis.rpartition(".")
            if name in _CAST_FIELDS:
                roles_of[axis] = roles.split("+") if roles else ["input", "weight"]
                for role in roles_of[axis]:
                    changes.setdefault(role, {})[name] = value
            elif name not in ("spec", "rules", *self._training_axes):
                whole |= dict.fromkeys(name.split("+"), value)
        spec = served_spec(spec.to_dict() | whole, runtime) if runtime else spec.replace(**whole)
        casts = {
            role: cast.replace(**changes[role])
            for role, cast in spec.casts.items()
            if role in changes
        }
        for axis, moved in roles_of.items():
            if casts.keys().isdisjoint(moved):
                raise ValueError(f"the axis {axis} has no cast to change")
        settings = {axis: value for axis, value in values.items() if axis in self._training_axes}
        # An axis over a scale rule is the user's own choice, which no runtime may override.
        spelled = {role: cast.to_dict() | changes[role] for role, cast in casts.items()}
        spec = served_spec(spec.to_dict() | spelled, runtime) if runtime else spec.replace(**casts)
        rules = served_rules(values.get("rules", self.rules), runtime)
        return Variant(labels, spec, rules, settings)


def _axis(name: Any, training: list[str]) -> str:
    roles, dot, last = str(name).replace("-", "_").rpartition(".")
    if dot:
        checked = [
            one_of(f"each role in the axis {name}", role, ROLES) for role in roles.split("+")
        ]
        return f"{'+'.join(checked)}.{one_of(f'the field in the axis {name}', last, _CAST_FIELDS)}"
    choices = ROLES if "+" in last else ("spec", "rules", *FIELDS, *_CAST_FIELDS, *training)
    return "+".join(one_of("an axis", part, choices) for part in last.split("+"))


def _label(value: Any) -> str:
    plain = value is None or isinstance(value, Mapping | list | tuple | bool)
    return json.dumps(value, default=str) if plain else str(value).strip()


def _matches(labels: dict[str, str], selection: dict[str, set[str]]) -> bool:
    return all(labels[axis] in wanted for axis, wanted in selection.items())
