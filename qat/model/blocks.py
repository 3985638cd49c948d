"""The repeated blocks of a model, by which it is sharded and checkpointed."""

from torch import nn


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Find the blocks that a model runs one after another.

    Args:
        model: Any module.

    Returns:
        The modules with a `forward` in its outermost `ModuleList`s, in order.

    Example:
        >>> layers = torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)])
        >>> qat.model.repeated_blocks(torch.nn.ModuleDict({"layers": layers})) == list(layers)
        True
    """
    found: dict[nn.Module, None] = {}
    for child in model.children():
        is_block = isinstance(model, nn.ModuleList) and type(child).forward is not nn.Module.forward
        found |= dict.fromkeys([child] if is_block else repeated_blocks(child))
    return list(found)
