"""What vLLM and transformers do with each scheme of compressed-tensors."""

from typing import Any

_POWERS_OF_TWO = {"scale": "e8m0", "scale_rounding": "rceil"}
# Where a runtime picks the scales itself: the role, the cast's format, block and scale, and the
# fields that it then follows.
SERVED_CASTS: dict[str, list[tuple[str, tuple[Any, ...], dict[str, Any]]]] = {
    "vllm": [
        ("input", ("e2m1", 32, "e8m0"), {"scale_rounding": "rceil"}),
        ("input", ("e4m3fn", 128, "fp32"), _POWERS_OF_TWO),
        ("weight", ("e4m3fn", (128, 128), "fp32"), _POWERS_OF_TWO),
    ],
    "transformers": [("input", ("e2m1", 32, "e8m0"), {"scale_rounding": "even"})],
}
