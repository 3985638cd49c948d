"""Finding and loading tasks of lm-evaluation-harness, by name or from YAML files."""

import difflib
import traceback
from collections.abc import Iterable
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
    for source in (part for given in sources for part in _parts(given)):
        try:
            own = _load(*_find(source, index))
        except Exception as error:  # a task runs code of its own, and reads from anywhere
            raise ValueError(f"harness_tasks: cannot load {source}: {cause_of(error)}") from error
        for kind, items in own.items():
            if twice := items.keys() & (loaded["tasks"] | loaded["groups"]):
                raise ValueError(f"harness_tasks names {min(twice)} twice, the second in {source}")
            loaded[kind] |= items
    return loaded


def cause_of(error: Exception) -> str:
    """The error in words. For a missing key the harness has none, but a method of that name."""
    text = str(error) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"


def _parts(source: str) -> list[str]:
    """`lm_eval` takes commas between tasks."""
    parts = [part.strip() for part in source.split(",") if part.strip()]
    return parts if parts and not Path(source).expanduser().exists() else [source]


def _load(manager: Any, specs: dict[str, str]) -> Loaded:
    own: Loaded = {"tasks": {}, "groups": {}}
    groups, members = set(manager.all_groups), _members(manager, specs)
    # The outermost groups come first, as they may change the settings of what they hold.
    for name in sorted(specs, key=lambda name: (name not in groups, name in members)):
        if name in own["tasks"] | own["groups"]:
            continue
        found = manager.load([specs[name]])
        if not found["tasks"]:
            raise ValueError(f"the group {name} is empty; give its `task` as a list")
        for shared in found["tasks"].keys() & own["tasks"]:
            # Results go by a task's name, so one group would be given the other's.
            if found["tasks"][shared].dump_config() != own["tasks"][shared].dump_config():
                raise ValueError(f"{name} and another group give {shared} different settings")
        own = {kind: own[kind] | found[kind] for kind in own}
    return own


def _members(manager: Any, names: Iterable[str]) -> set[str]:
    """What the groups among `names` list."""
    groups = [manager.task_index[name].cfg for name in set(names) & set(manager.all_groups)]
    listed = [x for group in groups if isinstance(group.get("task"), list) for x in group["task"]]
    return {str(x.get("group", x.get("task")) if isinstance(x, dict) else x) for x in listed}


def _find(source: str, index: Any) -> tuple[Any, dict[str, str]]:
    """A manager, and what it is to load for each name."""
    path = Path(source).expanduser().resolve()
    is_file = _is_yaml(path)
    files = [path] if is_file else _files_in(path)
    if not files:
        return index(None, True), {name: name for name in _built_in(source, index(None, True))}
    configs = {file: config for file in files if (config := _definition(file))}
    if not configs:
        raise ValueError("it defines no task or group")
    if is_file and "group" not in configs[path]:
        return index(None, False), {str(path): str(path)}

    folder = path.parent if is_file else path
    manager, specs = index(folder, False), dict[str, str]()
    names = {x.yaml_path: name for name, x in manager.task_index.items()}
    for file, config in configs.items():
        if file in names:
            specs[names[file]] = names[file]
        elif file.suffix != ".yaml" and "group" in config:
            raise ValueError(f"the harness finds a group only in a .yaml file; rename {file}")
        elif file.suffix == ".yaml" or config["task"] in (*manager.all_tasks, *specs):
            raise ValueError(f"{file} has a bad include, or the name of another task")
        else:  # the index leaves out other suffixes
            specs[config["task"]] = str(file)
    if _members(manager, manager.all_groups) - set(manager.all_tasks):
        manager = index(folder, True)
    for config in configs.values():
        for member in config["task"] if isinstance(config.get("task"), list) else ():
            if isinstance(member, str) and member not in manager.all_tasks:
                raise ValueError(
                    f"its group lists {member}, which is neither a task of the harness nor in a "
                    f".yaml file under {folder}"
                )
    return manager, specs


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def _files_in(folder: Path) -> list[Path]:
    files = sorted(filter(_is_yaml, folder.rglob("*"))) if folder.is_dir() else []
    return [file for file in files if ".ipynb_checkpoints" not in file.parts]


def _definition(file: Path) -> dict[str, Any]:
    """The file's keys, unless it is only a part that others include. No tag is acted on."""
    with file.open("rb") as stream:
        config = yaml.load(stream, yaml.BaseLoader)
    return config if isinstance(config, dict) and config.keys() & {"task", "group"} else {}


def _built_in(pattern: str, manager: Any) -> list[str]:
    if not (names := manager.match_tasks([pattern])):
        near = difflib.get_close_matches(pattern, manager.all_tasks)
        raise ValueError(
            f"{pattern!r} is not a task of the harness, or a YAML file or a folder of them; "
            + (f"did you mean {' or '.join(near)}?" if near else "`lm_eval ls tasks` has them")
        )
    return names
