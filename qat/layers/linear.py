"""Linear and bilinear layers."""

from typing import Any

from torch import Tensor, nn

from qat.layers.base import QuantLayer, WeightPart, refuse_rotation
from qat.ops.autograd import quantized_product
from qat.ops.products import BILINEAR
from qat.spec import ROLES, Spec


class LinearLayer(QuantLayer):
    """Any layer that computes `x @ matrix.T + bias`."""

    weight: Tensor
    bias: Any

    def matrix(self, delta: Tensor | None = None) -> Tensor:
        """The weight, plus an adapter's `delta`, as [out, in]."""
        return self.weight if delta is None else (self.weight + delta).to(self.weight.dtype)

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart()]

    def forward(self, input: Tensor, delta: Tensor | None = None) -> Tensor:
        if not self.quantizing:
            return super().forward(input)
        shared = None
        if self.amax_peers and not self.weight_is_cast:
            shared = self.joint_amax(*[self._reachable(peer.matrix()) for peer in self.peers()])
        return self.linear(input, self.matrix(delta), self.bias, weight_amax=shared)

    def _reachable(self, sibling: Any) -> Tensor:
        if sibling.is_meta and not self.weight.is_meta:
            raise RuntimeError(
                "this layer shares its weight's scale with siblings that are offloaded; keep whole "
                "blocks on one device, or use a cast with no tensor-level scale"
            )
        if type(sibling).__name__ == "DTensor":  # FSDP2 has sharded it apart from this one
            return sibling.detach().full_tensor().to(self.weight.dtype)
        return sibling


class TransposedLinearLayer(LinearLayer):
    """For Hugging Face's `Conv1D`, whose weight is [in, out]."""

    def matrix(self, delta: Tensor | None = None) -> Tensor:
        return super().matrix(delta).T

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart(view=Tensor.t)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self.spec})"


class QuantLinear(LinearLayer, nn.Linear):
    """`nn.Linear` on cast operands: Q(x) @ Q(W).T + b. Takes its arguments, and `spec=`."""


class QuantBilinear(QuantLayer, nn.Bilinear):
    """`nn.Bilinear` with each operand cast along its last dimension. It also takes `spec=`."""

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        refuse_rotation(spec, ROLES, "a rotation does not cancel among three operands")
        return spec

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart()]

    def record_layout(self) -> tuple[int, tuple[int, ...]]:
        return 2, ()

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        if not self.quantizing:
            return super().forward(input1, input2)
        batch = input1.shape[:-1]
        if (input1.shape, input2.shape) != (
            (*batch, self.in1_features),
            (*batch, self.in2_features),
        ):
            raise ValueError(
                f"expected shapes (*, {self.in1_features}) and (*, {self.in2_features}); "
                f"got {tuple(input1.shape)} and {tuple(input2.shape)}"
            )
        caster = self.casters()
        operands = (
            input1.reshape(-1, self.in1_features),
            input2.reshape(-1, self.in2_features),
            self.weight,
        )
        result = quantized_product(BILINEAR, operands, self.bias, self.spec, caster)
        return caster("output", 0).apply(result).view(*batch, self.out_features)
