"""Linear and bilinear layers."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart, refuse_rotation
from qat.layers.parent_pass import ParentPass, has_foreign_hooks
from qat.layers.quantizers import LayerQuantizers
from qat.layers.siblings import FusedSiblings
from qat.layers.split import split_linear
from qat.layers.split_rules import SPLIT_BY_TRANSFORMERS
from qat.ops.autograd import quantized_product
from qat.ops.products import BILINEAR
from qat.ops.projection import project
from qat.ops.quantizer import UNKNOWN, KnownAmax
from qat.ops.reuse import may_reuse
from qat.ops.weight_cache import Sources
from qat.spec import ROLES, Spec, SpecLike
from qat_kernels.functional import is_dtensor


class LinearLayer(QuantLayer):
    """Any layer that computes `x @ matrix.T + bias`.

    Attributes:
        fused_siblings: The projections that a runtime fuses with this one, if `prepare` found any.
        parent_pass: What it shares with other layers of its parent that may take its input.
        lora_link: The link to the LoRA layer around this one, if `prepare` found one.
    """

    weight: Tensor
    bias: Any
    fused_siblings: FusedSiblings | None = None
    parent_pass: ParentPass | None = None
    lora_link: Any = None

    @property
    def input_width(self) -> int | None:
        """How many features the input has, if the layer says."""
        return getattr(self, "in_features", None)

    @property
    def measures_weight(self) -> bool:
        """Whether the weight's scale comes from a measured amax, which siblings can share."""
        quantizer = self.quantizers.products["", 0].weight
        return quantizer is not None and quantizer.measures

    @property
    def may_change_weight(self) -> bool:
        """Whether calling the layer runs code that could change its weight before the cast."""
        return (
            type(self).forward is not LinearLayer.forward
            or is_parametrized(self)
            or has_foreign_hooks(self)
            or (self.lora_link is not None and not self.lora_link.active())  # PEFT may unmerge
        )

    def build_quantizers(self, spec: Spec) -> LayerQuantizers:
        if (
            self.fused_siblings is not None
            and spec.weight is not None
            and spec.weight.measures_amax
        ):
            self.fused_siblings.keep_alive()
        return super().build_quantizers(spec)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """The weight as [out, in]."""
        return weight

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart(view=self.as_matrix)]

    def effective_weight(self, stored: Tensor, name: str = "weight") -> Tensor:
        return stored if self.lora_link is None else self.lora_link.merged(stored)

    def scale_group(self) -> list[tuple[QuantLayer, WeightPart]]:
        if self.fused_siblings is None or not self.measures_weight:
            return []
        return [(layer, layer.weight_parts()[0]) for layer in self.fused_siblings.sharing()]

    def forward(self, input: Tensor) -> Tensor:
        if not self.quantizing:
            return super().forward(input)
        return self._with_own_weight(input, self.bias)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        # A subclass that passes `self.weight` gets its adapters and its siblings' scale too.
        if weight is self.weight and not options:
            return self._with_own_weight(x, bias)
        if self.lora_link is not None and self.lora_link.active():
            raise ValueError(
                f"LoRA cannot be merged into the weight that {type(self).__name__} makes; pass "
                "self.weight itself to self.linear, or leave the layer out of target_modules"
            )
        return super().linear(x, weight, bias, **options)

    def add_weight_sources(self, sources: Sources) -> None:
        """Add to `sources` all that the effective weight is made from."""
        sources.parameter(self, "weight")
        sources.can_keep &= type(self).effective_weight is LinearLayer.effective_weight
        if (link := sources.entry(vars(self), "lora_link")) is not None:
            link.add_sources(sources)

    def _with_own_weight(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if type(x) is not Tensor and is_dtensor(x):
            return split_linear(self, x, bias)
        quantizers, cache, shared = self.quantizers.products["", 0], self.weight_cache, None
        if self.parent_pass is not None and (cache is not None or may_reuse()):
            shared = self.parent_pass.shared_input(self, x)
        return project(self, cache, quantizers, x, bias, shared, self._matrix, self._add_sources)

    def _matrix(self, afresh: bool) -> tuple[Tensor, KnownAmax]:
        if compat.is_split_by_transformers(self):
            raise ValueError(SPLIT_BY_TRANSFORMERS)
        matrix = self.as_matrix(self.effective_weight(self.weight))
        if self.fused_siblings is not None:
            quantizer = self.quantizers.products["", 0].weight_unless_precast
            if quantizer is not None and quantizer.measures:
                return matrix, self.fused_siblings.weight_amax(self, quantizer, matrix, afresh)
        return matrix, UNKNOWN

    def _add_sources(self, sources: Sources) -> None:
        self.add_weight_sources(sources)
        siblings = sources.entry(vars(self), "fused_siblings")
        if siblings is not None and self.measures_weight:
            siblings.add_sources(sources)


class QuantLinear(LinearLayer, nn.Linear):
    """`nn.Linear` on cast operands: Q(x) @ Q(W).T + b.

    Args:
        in_features: As in `nn.Linear`.
        out_features: As in `nn.Linear`.
        bias: As in `nn.Linear`. The bias is never cast.
        device: As in `nn.Linear`.
        dtype: As in `nn.Linear`.
        spec: A `Spec`, a preset's name, or None for float.

    Example:
        >>> layer = qat.layers.QuantLinear(64, 16, spec="fp8")
        >>> layer(torch.full((8, 64), 3.0)).shape
        torch.Size([8, 16])
        >>> [quantizer.role for quantizer in layer.quantizers], layer.input_amax
        (['input', 'weight'], tensor(3.))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        spec: SpecLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, spec=spec)


class QuantBilinear(QuantLayer, nn.Bilinear):
    """`nn.Bilinear` with each operand cast along its last dimension.

    Args:
        *args: The arguments of `nn.Bilinear`.
        spec: A `Spec`, a preset's name, or None for float. Both inputs take its `input` cast.
        **kwargs: The keyword arguments of `nn.Bilinear`.

    Raises:
        ValueError: The spec has a rotation, which cannot cancel among three operands.
    """

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        refuse_rotation(spec, ROLES, "a rotation does not cancel among three operands")
        return spec

    def build_quantizers(self, spec: Spec) -> LayerQuantizers:
        return LayerQuantizers(spec, inputs=2)

    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart()]

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        if not self.quantizing:
            return super().forward(input1, input2)
        batch = input1.shape[:-1]
        expected = (*batch, self.in1_features), (*batch, self.in2_features)
        if (input1.shape, input2.shape) != expected:
            raise ValueError(
                f"expected shapes (*, {self.in1_features}) and (*, {self.in2_features}); "
                f"got {tuple(input1.shape)} and {tuple(input2.shape)}"
            )
        quantizers = self.quantizers.products["", 0]
        inputs = input1.reshape(-1, self.in1_features), input2.reshape(-1, self.in2_features)
        result = quantized_product(BILINEAR, quantizers, self, inputs, self.weight, self.bias)
        return quantizers.cast_output(result, self).view(*batch, self.out_features)
