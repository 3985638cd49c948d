"""Workers change no batch and no result, and a failure in one is no worse than without it."""

import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from qat_recipes.run import loading
from qat_recipes.run.config import resolve
from qat_recipes.run.loading import Batches, Loader, worker_count
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks import Task
from qat_recipes.tasks.registry import task_for


class Drawn:
    """Takes a number from each generator that an augmentation might."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Own(Task):
    load_data = build_model = predict = None


OWN = {"recipe": f"{__name__}:Own"}


def pair(number):
    return [number, number + 1]


def loader_of(workers, task=None, examples=None):
    batches = Batches(task or Own(resolve(OWN)), examples or Drawn(), pair)
    return Loader(batches, range(1, 11, 2), workers, pinned=False)


def test_the_default_suits_the_device_and_the_task(monkeypatch):
    def count(device, *settings):
        return worker_count(resolve(*settings), torch.device(device))

    monkeypatch.setattr(loading, "start_method", lambda: "fork")
    assert [count("cpu"), count("cuda"), count("cuda", OWN)] == [0, 4, 1]
    monkeypatch.setattr(loading, "start_method", lambda: "spawn")
    assert [count("cuda"), count("cuda", {"loader_workers": 3})] == [0, 3]
    with pytest.raises(ValueError, match="loader_workers must be"):
        resolve({"loader_workers": -1})


def test_workers_give_the_same_batches_from_where_training_stopped():
    before = random.getstate(), np.random.get_state()[1].tolist()
    expected = list(loader_of(0))
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert len(torch.cat(expected)[:, 1:].unique()) == 30
    first, second = loader_of(2), loader_of(3)
    batches = iter(first)
    taken = [next(batches), next(batches)]
    second.load_state_dict(first.state_dict())
    assert_close([*taken, *second], expected, rtol=0, atol=0)


def test_a_spawned_worker_gets_the_data_and_not_the_teacher(inputs, monkeypatch, capsys):
    monkeypatch.setattr(loading, "start_method", lambda: "spawn")
    given = {"model": str(inputs / "model"), "train": str(inputs / "train.txt"), "seq_len": 8}
    task = task_for(resolve({"recipe": "distill"}, given))
    task.distiller = threading.Lock()  # cannot be pickled
    assert_close(*(list(loader_of(n, task, task.training_data)) for n in (1, 0)), rtol=0, atol=0)
    assert "without workers" not in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"can be pickled .*--loader-workers 0"):
        list(loader_of(1, examples=[threading.Lock()]))


def test_an_error_in_the_data_is_raised_as_it_is():
    with pytest.raises(IndexError, match=r"^list index out of range$"):
        list(loader_of(1, examples=[1, 2, 3]))


def test_a_batch_that_no_worker_can_send_is_loaded_here(capsys):
    task = Own(resolve(OWN))
    task.collate = lambda rows: lambda: rows
    batches = [batch() for batch in loader_of(1, task)]
    assert_close([torch.stack(rows) for rows in batches], list(loader_of(0)))
    assert capsys.readouterr().err.count("loading without workers") == 1


def test_a_signal_to_every_process_saves_and_the_run_resumes_with_other_workers(
    command, tmp_path, monkeypatch, capsys
):
    settings = {"trainer.accumulate_grad_batches": 2, "eval_batches": 2}
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    others, step, sent = set(multiprocessing.active_children()), TaskModule.training_step, []

    def signal_all(self, batch, index):
        if index == 4 and not sent:
            sent.extend(set(multiprocessing.active_children()) - others)
            for process in (*sent, multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGTERM)
        return step(self, batch, index)

    monkeypatch.setattr(TaskModule, "training_step", signal_all)
    with pytest.raises(SystemExit, match=r"^143$"):
        command("train", **settings, loader_workers=2)
    assert "step-3.ckpt; the same command resumes" in capsys.readouterr().err
    assert [process.is_alive() for process in sent] == [False, False]
    assert command("train", **settings, loader_workers=1)["loss"] == unbroken["loss"]
