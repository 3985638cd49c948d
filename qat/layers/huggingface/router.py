"""The routers of Hugging Face's mixtures of experts."""

from typing import Any

from torch import Tensor, nn

from qat.layers.base import QuantLayer, WeightPart
from qat.layers.huggingface.intercept import ReplaceCalls


class RouterLayer(QuantLayer):
    """A router whose logits come from one call of `linear`."""

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.quantizing:
            return super().forward(*args, **kwargs)
        mode = ReplaceCalls((nn.functional.linear,), self._logits)
        with mode:
            result = super().forward(*args, **kwargs)
        mode.expect(1, self)
        return result

    def _logits(self, _: int, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(input, weight, bias)
