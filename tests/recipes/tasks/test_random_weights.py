"""Ranks that each keep a share of a new model's weights have, between them, one process's."""

from unittest import mock

import pytest
import torch

from qat_recipes.tasks.language import sharded
from support import architectures


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_family(name):
    config, cls, sent = architectures.build(name).config, architectures.model_class(name), {}

    def model_of(rank):
        numbers = iter(range(10**6))

        def broadcast(values, owner):
            number = next(numbers)
            if owner == rank:
                sent[number] = values.clone()
            values.copy_(sent.get(number, values))

        dist = mock.Mock(get_rank=lambda: rank, get_world_size=lambda: 2, broadcast=broadcast)
        torch.manual_seed(0)
        with mock.patch.object(sharded, "dist", dist):
            return sharded.with_random_weights(lambda: cls(config), lambda x: x, "cpu")

    *_, last = map(model_of, range(2))
    torch.manual_seed(0)
    torch.testing.assert_close(last.state_dict(), cls(config).state_dict(), rtol=0, atol=0)
