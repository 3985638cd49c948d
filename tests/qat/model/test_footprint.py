"""`footprint`, against what real steps hold."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.model import footprint
from support import architectures


def saved_bytes(model, step):
    """What autograd keeps in a real forward pass, less the model's own tensors."""
    own = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    found = {}

    def note(x):
        if (storage := x.untyped_storage()).data_ptr() not in own:
            found[storage.data_ptr()] = storage
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        step()
    return sum(storage.nbytes() for storage in found.values())


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama_tied", {"num_hidden_layers": 4}),
        ("gpt2", {"n_layer": 3}),
        ("mixtral", {"num_hidden_layers": 3}),
        ("deepseek_v3", {"num_hidden_layers": 3}),  # its first block is dense
    ],
)
def test_it_counts_what_a_real_step_saves(name, changes, mixed):
    model = architectures.build(name, **changes).float().train()
    qat.prepare(model, "mxfp4")
    empty, batch = copy.deepcopy(model).to("meta"), architectures.batch(name, 64)

    def step(either):
        with torch.autocast("cpu", enabled=mixed, cache_enabled=False):
            return either.base_model(**batch, use_cache=False).last_hidden_state.sum()

    found = footprint(empty, lambda: step(empty))
    wanted = saved_bytes(model, lambda: step(model))
    assert found.between + found.within == pytest.approx(wanted, rel=0.07)
    assert found.within / len(qat.model.repeated_blocks(model)) <= found.largest < found.within


class Block(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.inner = nn.Sequential(nn.Linear(8, 2**20), nn.ReLU(), nn.Linear(2**20, 8))

    def forward(self, x):
        self.calls.append(self)
        return self.inner(x)


def test_blocks_that_are_alike_run_once_and_take_no_memory():
    calls, tokens = [], 2**16
    with torch.device("meta"):
        blocks = nn.ModuleList(Block(calls) for _ in range(50))
    before = dict(blocks.named_parameters())

    def step():
        x = torch.zeros(tokens, 8, requires_grad=True)
        for block in blocks:
            x = block(x)
        return x.sum()

    found = footprint(blocks, step, divided=[block.inner for block in blocks])
    hidden = tokens * 2**20 * 4
    assert calls == [blocks[0]]
    assert (found.largest, found.within, found.divided) == (hidden, 50 * hidden, 50 * hidden)
    assert found.between == 51 * tokens * 8 * 4
    assert hidden <= found.working < 2.01 * hidden
    assert all(x is before[name] and x.grad is None for name, x in blocks.named_parameters())
    assert not any("forward" in vars(block) for block in blocks)


def test_a_shape_that_depends_on_the_weights_is_an_error_and_changes_nothing():
    model = nn.Linear(8, 8)
    weight = model.weight
    with pytest.raises(RuntimeError, match="nonzero"):
        footprint(model, lambda: model(torch.ones(8)).nonzero())
    assert model.weight is weight
