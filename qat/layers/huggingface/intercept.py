"""Replacing the products in Hugging Face code that multiplies inline.

Each model has its own routers and attention, with soft caps, sinks or biases. So the model's own
code runs, and only its products are replaced.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class ReplaceCalls(TorchFunctionMode):
    """Sends calls of some functions to `replacement`, which is told how many came before."""

    def __init__(self, functions: Collection[Any], replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.functions, self.replacement, self.calls = functions, replacement, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.functions:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return self.replacement(self.calls - 1, *args, **(kwargs or {}))

    def expect(self, calls: int, owner: nn.Module) -> None:
        """Raise RuntimeError unless the code of `owner` made that many calls."""
        if self.calls != calls:
            raise RuntimeError(
                f"{type(owner).__name__} ran {self.calls} products where {calls} were expected, "
                "so it cannot be quantized; leave it in float with a rule"
            )
