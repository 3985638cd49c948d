"""`seeded`, on stand-ins for the generators of two GPUs."""

from contextlib import contextmanager

import torch

from qat.utils import seeded


def test_the_given_device_is_seeded_and_not_the_current_one(monkeypatch):
    states, current = {0: "first", 1: "second"}, [0]

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    stand_ins = {
        "device": select,
        "manual_seed": lambda seed: states.update({current[-1]: seed}),
        "get_rng_state": lambda device: states[device.index],
        "set_rng_state": lambda state, device: states.update({device.index: state}),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with seeded(torch.device("cuda", 1), 7):
        assert (states, current) == ({0: "first", 1: torch.initial_seed()}, [0])
    assert states == {0: "first", 1: "second"}
