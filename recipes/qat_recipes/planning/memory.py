"""The memory that each device needs at each stage of a run."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from qat_recipes.planning.machine import USABLE_SHARE, Machine
from qat_recipes.planning.weights import FP32, Weights
from qat_recipes.planning.workload import Workload
from qat_recipes.tasks.language.lora import base_cast

PARTS = (
    *("weights", "gradients", "optimizer", "frozen weights", "teacher", "float reference"),
    *("cached casts", "gathered blocks", "activations", "logits and loss", "temporaries"),
)
# Those that `--cpu-offload` keeps on the host.
_SHARDED = PARTS[:6]
# For each byte of a weight: two moments of one byte, and an fp32 scale for each 256 of them.
_STATE_IN_8_BITS = 2 * (1 + FP32 / 256) / FP32
# GPTQ holds so many fp32 matrices of the size of a Hessian, and so many of a layer's inputs.
_HESSIANS, _INPUTS = 5, 4
# The samples that `generate_text` writes at once.
_SAMPLES = 64

Parts = dict[str, float]


@dataclass(frozen=True)
class Setup:
    """The choices that bear on a run's memory, other than its task.

    Attributes:
        devices: On each node.
        is_sharded: Whether the model is under FSDP2.
        in_8_bits: Whether the optimizer is adamw8bit, and not the task's.
    """

    devices: int
    nodes: int
    is_sharded: bool
    tensor_parallel: int
    batch_size: int
    accumulation: int
    checkpointing: bool
    offload: bool
    in_8_bits: bool
    lora_base: str | None

    @property
    def data_parallel(self) -> int:
        """How many batches are taken at once."""
        return self.devices * self.nodes // self.tensor_parallel

    @property
    def shards(self) -> int:
        """Into how many parts FSDP2 cuts each weight."""
        return self.data_parallel if self.is_sharded else 1


class Estimate(NamedTuple):
    """A run's memory, in bytes.

    Attributes:
        stages: For each moment at which the peak may lie, what one device holds then.
        host: What each node holds for its GPUs.
    """

    stages: dict[str, Parts]
    host: float

    @property
    def peak(self) -> float:
        """The most that a device holds."""
        return max(sum(parts.values()) for parts in self.stages.values())

    def fits(self, machine: Machine) -> bool:
        """Whether it leaves room for what is not counted."""
        on_host = self.host <= USABLE_SHARE * (machine.host_memory or math.inf)
        return on_host and self.peak <= USABLE_SHARE * machine.device_memory


def estimate(work: Workload, setup: Setup, machine: Machine) -> Estimate:
    """Add up what the run holds at each stage."""
    settings = work.settings
    stages = _training(work, setup) if settings.trains else {}
    stages["scoring"] = _scoring(work, setup, machine)
    if tokens := _tokens_to_solve_on(work, setup):
        stages["GPTQ"] = _solving(work, setup, tokens)
    host = 0.0
    if setup.offload and machine.is_gpu:
        host = max(sum(parts.pop(name, 0) for name in _SHARDED) for parts in stages.values())
    if settings.share_to_generate():  # the writer is never offloaded
        stages["writing text"] = _writing(work, setup, machine)
    return Estimate(stages, host * setup.devices)


def _held(work: Workload, setup: Setup) -> Parts:
    weights = work.weights(setup.tensor_parallel, base_cast(setup.lora_base))
    shares = weights.trained / setup.shards, weights.frozen / setup.shards
    return dict(zip(("weights", "frozen weights"), shares, strict=True))


def _training(work: Workload, setup: Setup) -> dict[str, Parts]:
    """The two moments of a step: in the loss, and in the rest of the backward pass."""
    ranks, step = setup.tensor_parallel, work.training(setup.batch_size)
    own, held = work.weights(ranks, base_cast(setup.lora_base)), _held(work, setup)
    # DDP reduces a copy of the gradients.
    copies = 2 if setup.data_parallel > 1 and not setup.is_sharded else 1
    state = _STATE_IN_8_BITS if setup.in_8_bits else work.optimizer_state
    held |= {"gradients": copies * held["weights"], "optimizer": state * held["weights"]}
    outer, widened = own.outer.whole, own.widest_frozen
    if work.teacher is not None:
        teacher = work.teacher_weights(ranks)
        held["teacher"] = teacher.frozen / setup.shards
        outer, widened = outer + teacher.outer.whole, max(widened, teacher.widest_frozen)

    kept = 1 - step.divided / max(step.within, 1) * (1 - 1 / ranks)
    saved = step.between + (0 if setup.checkpointing else kept * step.within)
    again = kept * step.largest if setup.checkpointing else 0
    in_loss = held | {"activations": saved, "logits and loss": step.loss}
    in_block = held | {"activations": saved + again, "temporaries": step.working / ranks}
    if setup.is_sharded:
        in_loss["gathered blocks"] = outer + own.block.whole
        outer += own.outer.trained
        # A block's weights and those of the next; its gradients and those that are being reduced.
        in_block["gathered blocks"] = outer + 2 * sum(own.block)
        # The embeddings come last, when the activations are gone.
        in_table = held | {"gathered blocks": outer + sum(own.table) + own.table.trained}
        in_block = max(in_block, in_table, key=lambda parts: sum(parts.values()))
    else:
        for parts in (in_loss, in_block):
            parts["temporaries"] = parts.get("temporaries", 0) + widened
    return {"training: loss": in_loss, "training: backward": in_block}


def _scoring(work: Workload, setup: Setup, machine: Machine) -> Parts:
    parts, step = _held(work, setup), work.scoring(setup.batch_size)
    own = work.weights(setup.tensor_parallel, base_cast(setup.lora_base))
    if setup.is_sharded or not work.task.has_adapters:
        parts["float reference"] = sum(parts.values())
    if setup.is_sharded:
        parts["gathered blocks"] = own.outer.whole + _gathered_in_forward(own)
    # One GPU casts for each batch if the casts do not fit.
    elif not (setup.lora_base or (machine.is_gpu and setup.data_parallel == 1)):
        in_float = sum(x.weight.numel() for x in work.matrices) * (2 if machine.is_mixed else FP32)
        # Those of weights that are stored in 16 bits are kept as codes.
        as_codes = sum(x.packed(x.cast) for x in work.matrices)
        parts["cached casts"] = as_codes if own.widest_frozen else in_float
    larger = "logits and loss" if step.loss > step.working else "temporaries"
    parts |= {"activations": step.between, larger: max(step.loss, step.working)}
    widened = 0 if setup.is_sharded else own.widest_frozen
    return parts | {"temporaries": parts.get("temporaries", 0) + widened}


def _gathered_in_forward(weights: Weights) -> int:
    """Beside what stays: a unit, the buffer that it came in, and that of the one before."""
    block = weights.block.whole
    return weights.outer.whole + block + 2 * max(block, weights.table.whole)


def _tokens_to_solve_on(work: Workload, setup: Setup) -> int:
    settings = work.settings
    in_step = setup.batch_size * setup.accumulation
    if settings.recipe == "gptq":
        return settings.calibration_batches * in_step * settings.seq_len
    at_hand = max(settings.steps, settings.calibration_batches) * in_step * setup.data_parallel
    return min(settings.examples_to_solve_on(), at_hand) * getattr(settings, "seq_len", 0)


def _solving(work: Workload, setup: Setup, tokens: int) -> Parts:
    """Every rank solves each layer whole, with all the batches' passes waiting before it."""
    width = max((x.shape[-1] for x in work.matrices), default=0)
    parts = _held(work, setup) | {"activations": _INPUTS * FP32 * tokens * width}
    if setup.is_sharded:
        whole = work.weights(1, None)
        parts["gathered blocks"] = whole.outer.whole + max(2 * whole.block.whole, whole.table.whole)
    return parts | {"temporaries": _HESSIANS * FP32 * width**2}


def _writing(work: Workload, setup: Setup, machine: Machine) -> Parts:
    writer = work.teacher_weights(setup.tensor_parallel)
    size = 2 if "bf16" in machine.precision else FP32
    # One GPU writes fewer at once if they do not fit.
    samples = 1 if machine.is_gpu and not setup.is_sharded else _SAMPLES
    cache = size * samples * work.settings.seq_len * _cached_values(work.writer.config)
    parts = {"teacher": writer.frozen / setup.shards, "activations": cache / setup.tensor_parallel}
    if setup.is_sharded:
        return parts | {"gathered blocks": _gathered_in_forward(writer) * size / FP32}
    return parts | {"temporaries": writer.widest_frozen}


def _cached_values(config: Any) -> int:
    """The keys and values of one token, if every layer has full attention."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    heads = getattr(text, "num_key_value_heads", None) or heads
    return 2 * text.num_hidden_layers * heads * width
