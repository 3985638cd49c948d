"""Each architecture in each format: the export is refused before training, or it is right.

Without QAT_VLLM, each architecture goes through transformers in one format.
"""

import os
import shutil
from copy import deepcopy
from itertools import cycle

import pytest
import transformers
from packaging.version import Version

from qat.exporting.runtimes import VERSIONS, VLLM_CAST_HEADS
from qat.model import families
from runtimes.cells import FORMATS, RUNTIMES, Subject, check_cell
from runtimes.comparison import Trained
from runtimes.served import LoadError
from support import architectures
from support.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer to export")

STACKED_EXPERTS = (
    *("qwen3_moe", "qwen2_moe", "mixtral", "deepseek_v3", "olmoe", "glm4_moe", "granite_moe"),
    *("qwen3_next", "jamba", "qwen3_5_moe"),
)
NOT_IN_VLLM = ("t5", "jamba")
FOUR_BITS = ("mxfp4", "nvfp4", "mxfp4_weights", "nvfp4_weights", "int4_weights", "mixed")


def all_but(*formats):
    return [format for format in FORMATS if format not in formats]


# Every cell must be served but these, so that refusing everything cannot pass.
EXCUSED = [
    (RUNTIMES, ["gpt2"], FORMATS),
    (RUNTIMES, ["gpt_oss"], all_but("mxfp4_weights")),
    (RUNTIMES, ["deepseek_v3", "bert", "t5", "whisper"], ["kv_cache"]),
    (["vllm"], NOT_IN_VLLM, FORMATS),
    (["vllm"], [*STACKED_EXPERTS, "llama4_text", "llama4"], ["fp8_weights"]),
    (["vllm"], ["llama_tied", "falcon", "nemotron_h", "llama4_text", "llama4"], ["fp8_block"]),
    (["vllm"], ["qwen3_5_text", "qwen3_5", "qwen3_5_moe"], ["fp8_block"]),
    (["vllm"], ["gemma2", "cohere", "opt", "qwen3_next", "lfm2", "bert", "whisper"], ["head"]),
    (["vllm"], ["bert", "whisper"], ["mixed"]),
    (["vllm"], ["lfm2"], ["kv_cache"]),
    (
        ["transformers"],
        STACKED_EXPERTS,
        all_but("fp8_weights", "mxfp4_weights", "int4_weights", "mixed"),
    ),
    (["transformers"], ["granite_moe"], all_but("mixed")),
    (["transformers"], ["falcon", "t5"], FOUR_BITS),
    (["transformers"], ["t5"], ["head"]),
    (["transformers"], ["gpt_neox", "opt", "falcon", "llama4"], ["kv_cache"]),
]


def is_required(name, format, runtime):
    return not any(
        runtime in runtimes and name in names and format in formats
        for runtimes, names, formats in EXCUSED
    )


def cells():
    if os.environ.get("QAT_VLLM"):
        return [(name, format) for name in ARCHITECTURES for format in FORMATS]
    chosen, formats = [], cycle(FORMATS)
    for name in ARCHITECTURES:
        tried = (next(formats) for _ in FORMATS)
        required = (format for format in tried if is_required(name, format, "transformers"))
        chosen.append((name, next(required, FORMATS[0])))
    return chosen


@pytest.fixture(scope="module")
def subjects(tmp_path_factory, vllm_if_installed):
    """Gives an architecture's subject, and keeps only the last."""
    kept = {}

    def subject(name):
        if name not in kept:
            if kept:
                shutil.rmtree(kept.popitem()[1].folder)
            kept[name] = Subject(name, tmp_path_factory.mktemp(name), vllm_if_installed)
        return kept[name]

    return subject


@pytest.mark.parametrize(("name", "format"), cells())
def test_an_export_is_right_or_refused(name, format, subjects, vllm_if_installed, request):
    is_older = Version(transformers.__version__) < Version(VERSIONS["transformers"].split()[1])
    if is_older and ARCHITECTURES[name].kind == "multimodal":
        pytest.skip("transformers 5.17 fails on the FP8 layers of some multimodal models")
    runtimes = RUNTIMES if vllm_if_installed else ("transformers",)
    outcomes, wrong = check_cell(subjects(name), format, runtimes)
    for runtime in runtimes:
        outcome = outcomes[runtime, runtime].partition(":")[0]
        request.node.user_properties.append(("cell", (name, format, runtime, outcome)))
    assert not wrong, "\n".join(wrong[:12])
    required = [runtime for runtime in RUNTIMES if is_required(name, format, runtime)]
    for (asked, runtime), outcome in outcomes.items():
        if runtime in required and (asked or len(required) == len(RUNTIMES)):
            assert outcome == "served", f"runtime={asked!r}, in {runtime}"


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in NOT_IN_VLLM])
def test_vllm_fuses_only_the_siblings_that_we_know_of(name, subjects, vllm):
    subject, model = subjects(name), architectures.build(name)
    trained = Trained(subject.setup("fp8_weights").prepare(model), subject.batch)
    names = {layer: name for name, layer in model.named_modules()}
    known = [{names[layer] for layer in group} for group in families.fused_groups(model)]
    held = [
        {row.layer for row in trained.rows_of(layer)[1] if row}
        for layer in subject.in_float("vllm").layers.values()
    ]
    assert any(held)
    for fused in (layers for layers in held if len(layers) > 1):
        assert any(fused <= group for group in known), fused


@pytest.mark.parametrize("name", NOT_IN_VLLM)
def test_vllm_fails_loudly_on_what_it_lacks(name, subjects, vllm):
    with pytest.raises(LoadError):
        subjects(name).in_float("vllm")


def test_a_cast_head_is_allowed_only_where_the_matrix_loads_one():
    loaded = [name for name in ARCHITECTURES if is_required(name, "head", "vllm")]
    classes = {name: architectures.model_class(name).config_class for name in loaded}
    configs = [cls(**deepcopy(ARCHITECTURES[name].config)) for name, cls in classes.items()]
    assert {config.get_text_config().model_type for config in configs} == set(VLLM_CAST_HEADS)
