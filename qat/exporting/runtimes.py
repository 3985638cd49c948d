"""What vLLM and transformers do with each scheme of compressed-tensors, as data.

`tests/runtimes` checks each row against the runtime's own code. What a row says of a GPU is read
from that code, and has not been run.
"""

from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

# The releases that the table describes.
VERSIONS = {"vllm": "vLLM 0.36", "transformers": "transformers 5.27"}

# served: as trained, where the hardware can. float_inputs: the weights as trained, but no input
# cast. changed: another model, and no error. fails: an error on loading.
Outcome: TypeAlias = Literal["served", "float_inputs", "changed", "fails"]


class Behaviour(NamedTuple):
    """One row of the table. The names of weights and inputs are those of `schemes`.

    Attributes:
        layers: "linear" or "experts", or both.
        weights: The weights' schemes, or "*" for any.
        inputs: The inputs' schemes, or "*" for any.
        outcome: What becomes of such a layer.
        does: What the runtime does, to follow its name in a sentence.
        variable: An environment variable that the serving command needs.
        flag: An argument that it needs.
    """

    layers: str
    weights: str
    inputs: str
    outcome: Outcome
    does: str
    variable: str = ""
    flag: str = ""

    def covers(self, layer: str, weight: str, input: str) -> bool:
        """Whether the row is about this kind of layer with this scheme."""
        pairs = (layer, self.layers), (weight, self.weights), (input, self.inputs)
        return all(names == "*" or name in names.split() for name, names in pairs)


_FP8, _BLOCKS = "fp8_tensor fp8_row", "fp8_block fp8_block_e8m0"
_RUNS, _MXFP4 = "fp8_128 fp8_128_e8m0", "mxfp4_even mxfp4_rceil"
_NO_PLACE = "has no place for the stored scale of those inputs"
_IN_FLOAT = "leaves inputs in float on every GPU"
_FROM_ADA = "casts inputs as trained on Ada, Hopper and Blackwell, and not at all on Ampere"
_ON_BLACKWELL = "casts inputs as trained on Blackwell, and not at all on earlier GPUs"
_MX_DEFAULT = (
    "leaves inputs in float with the flag above; without it, Blackwell casts them to MXFP8"
)

# fmt: off
# For each runtime, the first row that covers a layer holds.
BEHAVIOURS = {
    "vllm": (
        Behaviour("experts", f"{_FP8} {_BLOCKS}", "float", "fails",
                  "has no method for FP8 experts with float inputs"),
        Behaviour("experts", "fp8_tensor", "fp8_static", "served", _FROM_ADA),
        Behaviour("experts", "fp8_row", "fp8_row", "served", _FROM_ADA),
        Behaviour("experts", "fp8_tensor", "fp8_tensor", "changed",
                  "takes one amax over the inputs of all experts"),
        Behaviour("experts", _FP8, "*", "fails",
                  "takes FP8 experts only with inputs that are scaled as their weights are"),
        Behaviour("*", f"{_FP8} {_BLOCKS} mxfp8 mxfp4", "nvfp4", "fails", _NO_PLACE),
        Behaviour("*", "mxfp8 mxfp4", "fp8_static", "fails", _NO_PLACE),
        Behaviour("*", f"{_FP8} {_BLOCKS} mxfp4 nvfp4 int4 int8", "float", "served", _IN_FLOAT),
        Behaviour("*", _FP8, "fp8_static fp8_row", "served", _FROM_ADA),
        Behaviour("*", _FP8, "*", "changed", "casts those inputs to FP8, token by token"),
        Behaviour("*", "fp8_block", _RUNS, "served",
                  f"{_FROM_ADA}; without the variable above, DeepGEMM rounds the weights again on "
                  "Hopper and Blackwell", variable="VLLM_USE_DEEP_GEMM=0"),
        Behaviour("*", "fp8_block_e8m0", _RUNS, "served",
                  "gives inputs power-of-two scales under DeepGEMM (Hopper, Blackwell) and fp32 "
                  "scales without it, and does not cast them on Ampere"),
        Behaviour("linear", _BLOCKS, "fp8_static", "fails", _NO_PLACE),
        Behaviour("*", _BLOCKS, "*", "changed", "casts those inputs to FP8 in runs of 128"),
        Behaviour("linear", "mxfp8", "float", "served", _MX_DEFAULT,
                  flag="""--quantization-config '{"linear": {"activation": null}}'"""),
        Behaviour("experts", "mxfp8", "float", "served", _MX_DEFAULT, flag="--moe-backend marlin"),
        Behaviour("*", "mxfp8", "mxfp8", "served", _ON_BLACKWELL),
        Behaviour("*", "mxfp8", "*", "changed", "casts those inputs to MXFP8"),
        Behaviour("*", "mxfp4", "mxfp4_rceil", "served", _ON_BLACKWELL),
        Behaviour("*", "mxfp4", "mxfp4_even", "served",
                  "casts inputs with the `rceil` rule, not `even`, on Blackwell; as trained under "
                  "Quark's emulation; and not at all on earlier GPUs"),
        Behaviour("experts", "mxfp4", "mxfp8", "served", _ON_BLACKWELL),
        Behaviour("*", "mxfp4", "*", "changed", "casts those inputs to MXFP4 or MXFP8"),
        Behaviour("*", "nvfp4", "nvfp4", "served", _ON_BLACKWELL),
        Behaviour("*", "*", "*", "fails", "has no method for that pair"),
    ),
    "transformers": (
        Behaviour("experts", "nvfp4", "*", "changed",
                  "drops the global scale of NVFP4 experts, which makes them far too large"),
        Behaviour("experts", f"mxfp8 {_BLOCKS}", "*", "fails", "cannot decode such experts"),
        Behaviour("*", "*", "float", "served", "leaves inputs in float"),
        Behaviour("experts", "*", "*", "float_inputs", "does not cast the inputs of experts"),
        Behaviour("*", "*", "mxfp4_rceil", "served", "casts inputs by `even`, not `rceil`"),
        Behaviour("*", "*", "fp8_128_e8m0", "served", "does not round its input scales"),
        Behaviour("*", "*", "*", "served", "casts inputs as trained"),
    ),
}
# fmt: on

_READ_AS_FLOAT = Behaviour("*", "*", "*", "changed", "reads this layer as float")
# Where vLLM departs from that: a pattern over "model type:layer name", and the row that holds.
VLLM_LAYERS = {
    r"llama4.*\.[qk]_proj": Behaviour(
        "*", _BLOCKS, "*", "fails", "reorders this layer's rows, which cuts its blocks"
    ),
    r".*\.kv_b_proj": Behaviour(
        "*", "*", "fp8_static nvfp4", "changed", "folds this layer's input cast into its weight"
    ),
    r"(xlm-)?(bert|roberta):(.*\.)?(pooler\.dense|classifier.*)": _READ_AS_FLOAT,
    r"falcon_h1:.*\.mamba\..*": Behaviour("*", "*", "*", "fails", "does not find it by name"),
    r"modernbert:head\.dense": _READ_AS_FLOAT,
    r"bloom:.*query_key_value": Behaviour(
        "*", f"fp8_tensor {_BLOCKS} mxfp4 nvfp4 int4 int8", "*", "fails", "reorders it row by row"
    ),
    r"llama4:(vision_model|multi_modal_projector)\..*": _READ_AS_FLOAT,
}
# The families whose layers vLLM does not find by name, so that all must have one scheme.
VLLM_OWN_NAMES = ("bert", "modernbert", "nomic_bert", "roberta", "xlm-roberta", "whisper")
# Parts of names that it spells otherwise in some families, and does not translate.
VLLM_SPELLINGS = {".mamba.": ".mixer."}
# The families that vLLM has dropped or never had, beside encoder-decoders other than Whisper.
VLLM_LACKS = ("dbrx", "falcon_mamba", "jamba", "mamba")
# The families whose attention it builds with no place for the scales of a cache.
VLLM_FLOAT_CACHES = ("bailing_moe", "lfm2", "lfm2_moe", "plamo3", "step3_text", "zamba2")
# The families in which it has been seen to load a cast head. Some others take the embedding for
# it, or overwrite the embedding with its codes, and raise nothing.
VLLM_CAST_HEADS = (
    *("deepseek_v3", "falcon", "gemma3_text", "glm4", "glm4_moe", "gpt_neox", "granite"),
    *("granitemoe", "llama", "llama4_text", "mistral", "mixtral", "nemotron_h", "olmo2", "olmoe"),
    *("phi", "phi3", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen3", "qwen3_5_moe_text"),
    *("qwen3_5_text", "qwen3_moe", "qwen3_vl_text", "starcoder2"),
)
# What becomes of a layer whose inputs and weight are rotated.
_rotated = partial(Behaviour, "*", "mxfp4", _MXFP4)
ROTATIONS = {
    "transformers": _rotated("changed", "ignores the rotation"),
    "vllm": _rotated("served", "rotates the inputs, and so refuses tensor parallelism"),
    "vllm, experts or head": _rotated("fails", "rotates the inputs of neither experts nor heads"),
    "vllm, bias": _rotated("fails", "cannot run a rotated layer that has a bias"),
    "vllm, other family": _rotated("fails", "is not known to load a rotation in this family"),
}
# The families in which vLLM has been seen to. It does not translate the names of rotated layers,
# and cannot load the matrix of one that the files hold fused, as Phi-3's do.
VLLM_ROTATES = (
    *("cohere", "gemma2", "gemma3", "gemma3_text", "glm4_moe", "granite", "granitemoe", "llama"),
    *("llama4", "llama4_text", "llava", "mistral", "mixtral", "olmo2", "olmoe", "qwen3"),
    "qwen3_moe",
)
# The families in which it has one weight for the embedding and the head, whatever the config says.
VLLM_TIED_HEADS = ("cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n_text", "lfm2", "lfm2_moe")
# What each does with the scales of an FP8 cache.
KV_CACHES = {
    "vllm": "stores keys and values so, with the trained scales",
    "transformers": "casts keys and values with the trained scales, and stores them in float",
}
# The families whose experts transformers loads as linear layers, whether or not they are in float.
UNSTACKED = ("llama4_text",)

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


def behaviour(runtime: str, layer: str, weight: str, input: str) -> Behaviour:
    """The row for one kind of layer with one scheme."""
    return next(row for row in BEHAVIOURS[runtime] if row.covers(layer, weight, input))
