"""Finding and loading tasks of lm-evaluation-harness, by name or from YAML files."""

import difflib
from functools import cache
from pathlib import Path
from typing import Any

import yaml

# Tasks and groups by name, under "tasks" and "groups", as the harness's `evaluate` takes them.
Loaded = dict[str, dict[str, Any]]


def load_tasks(sources: list[str], model: str) -> Loaded:
    """The tasks that these names, patterns, files and folders stand for, with their data."""
    from lm_eval.tasks import TaskManager

    @cache
    def index(folder: Path | None, built_in: bool) -> Any:  # the built-in ones take seconds
        # Some tasks size their prompts with the model's tokenizer.
        return TaskManager(None, folder, built_in, {"pretrained": model})

    loaded: Loaded = {"tasks": {}, "groups": {}}
    for source in sources:
        try:
            manager, names = _find(source, index)
            own: Loaded = {"tasks": {}, "groups": {}}
            # Groups come first, as they may change the settings of their tasks.
            for name in sorted(names, key=lambda name: name not in manager.all_groups):
                if name not in own["tasks"] | own["groups"]:
                    found = manager.load([name])
                    own = {kind: own[kind] | found[kind] for kind in own}
        except Exception as error:  # a task runs code of its own, and reads from anywhere
            cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise ValueError(f"harness_tasks: cannot load {source}: {cause}") from error
        for kind, items in own.items():
            if twice := items.keys() & (loaded["tasks"] | loaded["groups"]):
                raise ValueError(f"harness_tasks names {min(twice)} twice, the second in {source}")
            loaded[kind] |= items
    return loaded


def _find(source: str, index: Any) -> tuple[Any, list[str]]:
    """A manager, and what it is to load."""
    path = Path(source).expanduser().resolve()
    is_file = path.suffix in (".yaml", ".yml") and not path.is_dir()
    files = [path] if is_file else _files_in(path)
    if not files:
        return index(None, True), _built_in(source, index(None, True))
    configs = {file: config for file in files if (config := _definition(file))}
    if not configs:
        raise ValueError("it defines no task or group")
    groups = [config for config in configs.values() if "group" in config]
    if is_file and not groups:
        return index(None, False), [str(path)]

    folder = path.parent if is_file else path
    manager = index(folder, False)
    names = {x.yaml_path: name for name, x in manager.task_index.items()}
    if skipped := [file for file in configs if file not in names]:  # the index says nothing
        raise ValueError(f"{skipped[0]} has a bad include, or the name of another task")
    members = [x for name in manager.all_groups for x in manager.task_index[name].cfg["task"]]
    if any(member not in manager.all_tasks for member in members):
        manager = index(folder, True)
    return manager, [names[file] for file in configs]


def _files_in(folder: Path) -> list[Path]:
    files = sorted(folder.rglob("*.yaml")) if folder.is_dir() else []
    return [file for file in files if ".ipynb_checkpoints" not in file.parts]


def _definition(file: Path) -> dict[str, Any]:
    """The file's keys, unless it is only a part that others include. No tag is acted on."""
    with file.open("rb") as stream:
        config = yaml.load(stream, yaml.BaseLoader)
    return config if isinstance(config, dict) and config.keys() & {"task", "group"} else {}


def _built_in(source: str, manager: Any) -> list[str]:
    names = []
    for pattern in source.split(","):
        if not (matches := manager.match_tasks([pattern])):
            near = difflib.get_close_matches(pattern, manager.all_tasks)
            raise ValueError(
                f"{pattern!r} is not a task of the harness, or a YAML file or a folder of them; "
                + (f"did you mean {' or '.join(near)}?" if near else "`lm_eval ls tasks` has them")
            )
        names += matches
    return names
