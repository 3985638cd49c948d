"""Scoring a language model, as it is in memory, on tasks of lm-evaluation-harness."""

import copy
import json
import logging
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from qat.utils import opening_of, require
from qat_recipes.tasks.fingerprints import digest, model_digest
from qat_recipes.tasks.language.harness_tasks import cause_of, load_tasks

# For a standard error with no closed form. The harness's 100,000 take minutes for each model.
_RESAMPLES = 1000


class Harness:
    """The tasks that a language task's settings name, loaded and checked.

    Attributes:
        digest: Of all but the model that a score depends on.
        higher_is_better: For each figure that the tasks declare, named as task/metric.
    """

    def __init__(self, settings: Any, tokenizer: Any) -> None:
        self._library = require("lm_eval", "harness")
        self._settings, self._tokenizer = settings, tokenizer
        self._is_chat = bool(settings.harness_chat)
        if self._is_chat and not tokenizer.chat_template:
            raise ValueError(f"harness_chat needs a chat template, and {settings.model} has none")
        with _as_its_command():
            self._loaded = load_tasks(settings.harness_tasks, settings.model)
            tasks = {name: self._checked(name, x) for name, x in self._loaded["tasks"].items()}
        groups = {
            name: [x.child_names, _text(x.aggregate_metric_list)]
            for name, x in self._loaded["groups"].items()
        }
        options = version("lm_eval"), self._is_chat, settings.harness_batch_size or 1
        self.digest = digest([options, sorted(tasks.items()), sorted(groups.items())])
        self.higher_is_better = self._declared()

    def describe(self) -> str:
        """One line on what will be asked."""
        tasks = self._loaded["tasks"].values()
        examples = sum(len({request.doc_id for request in task.instances}) for task in tasks)
        line = f"{examples:,} examples in {len(tasks)} task{'s' * (len(tasks) > 1)}"
        if self._is_chat:
            return f"{line}, asked through the chat template"
        if self._tokenizer.chat_template:
            return f"{line}, asked as plain text; --harness-chat uses the model's chat template"
        return line

    def score(self, model: Any, device: torch.device | None = None) -> dict[str, Any]:
        """The model's figures, under any autocast that is on, with what they were measured on.

        It computes on `device`, or by default where its weights are.
        """
        try:
            with _as_its_command():
                for task in self._loaded["tasks"].values():
                    _seed_shots(task)
                found = self._library.evaluate(
                    lm=self._wrapped(model, device or model.device),
                    task_dict=self._loaded,
                    limit=self._settings.harness_limit,
                    bootstrap_iters=_RESAMPLES,
                    log_samples=False,
                    apply_chat_template=self._is_chat,
                    fewshot_as_multiturn=self._is_chat,
                )
        except Exception as error:  # a task runs code of its own
            raise ValueError(f"harness_tasks failed: {cause_of(error)}") from error
        figures = _figures(found)
        for name in self._loaded["tasks"]:
            if not any(figure.startswith(f"{name}/") for figure in figures):
                raise ValueError(
                    f"the harness task {name} gave no figure; its metric_list must suit its "
                    "output_type"
                )
        about = {"version": version("lm_eval"), "digest": self.digest, "chat": self._is_chat}
        return about | {"scores": figures}

    def _checked(self, name: str, task: Any) -> str:
        """Set the task's shots and build its prompts; give a digest of it."""
        if getattr(task, "UNSAFE_CODE", False):
            raise ValueError(
                f"the harness task {name} runs code that the model writes, which qat never does; "
                "export the model, and score that with lm_eval in a sandbox"
            )
        if getattr(task, "MULTIMODAL", False):
            raise ValueError(f"the harness task {name} needs images or audio, and not only text")
        own, asked = task.get_config("num_fewshot"), self._settings.harness_shots
        # As in the harness's command, a task that states 0 keeps it.
        task.set_config("num_fewshot", (own or 0) if asked is None or own == 0 else asked)
        _seed_shots(task)
        try:
            task.build_all_requests(limit=self._settings.harness_limit)
        except Exception as error:
            raise ValueError(
                f"the harness task {name} cannot make its prompts: {cause_of(error)}"
            ) from error
        config = task.dump_config()
        source = Path(config.get("metadata", {}).pop("config_source", ""))
        code = sorted(map(str, source.parent.glob("*.py"))) if source.is_file() else []
        # The config has the source of each function, but not of what that calls.
        reached = model_digest(*code) if code and b"!function" in source.read_bytes() else None
        config.get("metadata", {}).pop("pretrained", None)
        return digest([_text(config), reached, [_text([x.args, x.doc]) for x in task.instances]])

    def _declared(self) -> dict[str, bool | None]:
        def of(task: Any) -> dict[tuple[str, str], bool | None]:
            filters = [x["name"] for x in task.get_config("filter_list") or ()] or ["none"]
            return {(m, f): up for m, up in task.higher_is_better().items() for f in filters}

        declared = {name: of(task) for name, task in self._loaded["tasks"].items()}
        for name, group in self._loaded["groups"].items():
            declared[name] = {
                (metric, kept): up
                for task in group.get_all_tasks()
                for (metric, kept), up in of(task).items()
                for mean in group.aggregate_metric_list or ()
                if mean.metric == metric and kept in (mean.filter_list or [kept])
            }
        return {_name(task, *key): up for task, x in declared.items() for key, up in x.items()}

    def _wrapped(self, model: Any, where: torch.device) -> Any:
        from lm_eval.models.huggingface import HFLM

        class Placed(HFLM):
            device = where  # it would take that of the weights, which may be offloaded

        device = where.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        # It warns of every model that is already loaded. It also ties the head to the embedding,
        # which would drop a head that has weights of its own.
        quiet = mock.patch.object(logging.getLogger(HFLM.__module__), "disabled", True)
        with quiet, mock.patch.object(model, "tie_weights"):
            return Placed(
                model,
                backend="causal",
                tokenizer=copy.deepcopy(self._tokenizer),  # to which it may add a pad token
                # An end token after each prompt would be scored in the place of the answer's first.
                add_bos_token=None if opening_of(self._tokenizer) else False,
                batch_size=self._settings.harness_batch_size or 1,
                mixed_precision_dtype=autocast,
                softmax_dtype=torch.float32,
            )


@contextmanager
def _as_its_command() -> Iterator[None]:
    """With the seeds of `lm_eval`, by which some tasks shuffle, and with no output on stdout."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    # Its bootstrap would fork a pool, which can hang when the command's signal handler ends it.
    one_process = mock.patch.dict(os.environ, DISABLE_MULTIPROC="1")
    with one_process, isolate_rng(include_cuda=False), redirect_stdout(sys.stderr):
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


def _seed_shots(task: Any) -> None:
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def _text(values: Any) -> str:
    """The same in every process, so with no function's address."""
    return re.sub(r" at 0x[0-9a-f]+", "", json.dumps(values, default=repr))


def _name(task: str, metric: str, kept: str) -> str:
    return f"{task}/{metric}" if kept == "none" else f"{task}/{metric},{kept}"


def _figures(found: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each number in the harness's results, whose keys are "metric,filter"."""
    figures = {}
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, comma, kept = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            figure = {"value": float(value), "examples": values["sample_len"]}
            if isinstance(error := values.get(f"{metric}_stderr,{kept}"), Real):
                figure["stderr"] = float(error)
            if (shots := found["n-shot"].get(task)) is not None:
                figure["shots"] = shots
            figures[_name(task, metric, kept)] = figure
    return figures
