"""Taking the noise of the inputs' casts out of the gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from qat.layers.base import check_model, quantized_layers


@contextmanager
def float_inputs(model: nn.Module) -> Iterator[None]:
    """Within the block, train with the weights cast and the layers' inputs in float.

    Where the error of the inputs' casts is noise, it drowns the gradient of the weights' error,
    and a short run after `qat.transforms.gptq` does better without it. Where that error is regular,
    as in GPT-2, the model must learn to make up for it, and does far worse this way. So compare
    both on held-out data.

    Eval mode still casts everything, and a stored amax still follows the inputs. Layers that cast
    no weight, or that cast their gradients, are not affected. Keep the backward passes in the
    block too, as activation checkpointing runs the forward pass again. A copy that is made within
    the block is not in it.

    Args:
        model: A prepared model.

    Raises:
        ValueError: The model is not prepared.

    Example:
        >>> layer, x = qat.prepare(torch.nn.Linear(32, 8, bias=False), "mxfp4"), torch.randn(4, 32)
        >>> with qat.distillation.float_inputs(layer):
        ...     torch.equal(layer(x), x @ qat.fake_quant(layer.weight, "mxfp4").T)
        True
    """
    check_model(model)
    if not (layers := quantized_layers(model).values()):
        raise ValueError("the model has no quantized layer; call qat.prepare before float_inputs")
    with ExitStack() as stack:
        for layer in layers:
            if layer.weight_parts() and layer.spec.weight and not layer.spec.grad_output:
                stack.callback(setattr, layer, "spares_inputs", layer.spares_inputs)
                layer.spares_inputs = True
        yield
