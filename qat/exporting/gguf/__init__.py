"""The GGUF format, which llama.cpp and Ollama load."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from qat._utils.imports import require
from qat.exporting.exporter import Draft, Exporter, Keep, Request
from qat.exporting.gguf.blocks import NVFP4, BlockType, float_bytes
from qat.exporting.gguf.families import family_of
from qat.exporting.gguf.layout import Layout, layout
from qat.exporting.gguf.metadata import Metadata, model_metadata, rope_divisors
from qat.exporting.gguf.tensors import Stored, stored_size, stored_tensors
from qat.exporting.gguf.vocabulary import Vocabulary, vocabulary
from qat.exporting.source import Source, check_not_grown
from qat.exporting.state import ModelState

FILE = "model.gguf"
_LLAMA_CPP = f"""\
With llama.cpp:

```sh
llama-cli -m FOLDER/{FILE}     # chat
llama-server -m FOLDER/{FILE}  # an OpenAI-compatible server
```

The file holds the trained codes and scales, so do not quantize it again. Training left activations
in float. llama.cpp's CPU kernels round the inputs of a quantized matrix to 8 bits, in blocks of 32;
with BLAS, large batches stay in float outside experts. Its CUDA kernels, which were not run, round
them to 8 bits too, or on Blackwell to 4 bits in MXFP4 and NVFP4 prompts. It keeps keys and values
in fp16.
"""
_OLLAMA = f"""\
With Ollama:

```sh
echo "FROM FOLDER/{FILE}" > Modelfile
ollama create my-model && ollama run my-model
```

Ollama replaces the chat template with the nearest of its own, which may lack a default system
prompt; `TEMPLATE` and `SYSTEM` in the Modelfile set them. It computes YaRN and Gemma's sliding
window in its own way.
"""


class _Plan(NamedTuple):
    """All of a file but its weights."""

    architecture: str
    metadata: Metadata
    slots: Layout
    types: Counter[BlockType]
    vocabulary: Vocabulary


def _plan(request: Request) -> _Plan:
    require("gguf", "gguf")  # first, since no change to the model would help without it
    model: Any = request.model
    family = family_of(model)
    metadata = model_metadata(model.get_decoder(), family)
    slots = layout(model, family)
    types = Counter(slot.type for found in slots.values() for slot in found if slot.type)
    if not types:
        raise ValueError("the text model casts no weight; use a spec such as mxfp4_weights")
    if request.given_tokenizer is None and request.tokenizer is not None:
        check_not_grown(model)
    return _Plan(family.architecture, metadata, slots, types, vocabulary(request.tokenizer, model))


def _draft(request: Request, plan: _Plan, state: ModelState, keep: Keep) -> Draft:
    model: Any = request.model
    source = Source.of(model)
    released = model.config if source is None else source.config
    dtype = None if source is None else released.dtype
    tensors = [x._replace(data=keep(x.data)) for x in stored_tensors(plan.slots, state, dtype)]
    if (divisors := rope_divisors(model.get_decoder())) is not None:
        tensors.append(Stored("rope_freqs.weight", *float_bytes(divisors)))
    name = Path(model.name_or_path).name or model.config.model_type
    serving = _serving(plan, model.config, is_part=released.get_text_config() is not released)
    return Draft(lambda folder: _write(folder / FILE, name, plan, tensors), serving)


def _size(request: Request) -> int:
    require("gguf", "gguf")
    model: Any = request.model
    return stored_size(layout(model, family_of(model)), model.state_dict())


EXPORTER = Exporter(("llama.cpp",), _plan, _draft, _size)


def _write(path: Path, name: str, plan: _Plan, tensors: list[Stored]) -> None:
    gguf = require("gguf", "gguf")
    metadata = {f"{plan.architecture}.{key}": value for key, value in plan.metadata.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in plan.vocabulary.metadata.items()}
    with closing(gguf.GGUFWriter(path, plan.architecture)) as writer:
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[plan.types.most_common(1)[0][0].file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            if type(value) is int:  # llama.cpp insists on unsigned, which is not the default
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        if plan.vocabulary.chat_template:
            writer.add_chat_template(plan.vocabulary.chat_template)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor(tensor.name, tensor.data.numpy(), raw_dtype=kind)
        tensors.clear()  # the writer lets go of each as it goes, which frees the spool's disk
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _serving(plan: _Plan, config: Any, is_part: bool) -> str:
    notes = list(plan.vocabulary.caveats)
    if is_part:
        notes.append("The file holds the text model alone: no vision or audio tower is in it.")
    length = plan.metadata["context_length"]
    if length < config.get_text_config().max_position_embeddings:
        notes.append(
            f"llama.cpp has no sliding window for this model, so the file's context length is the "
            f"window's, {length} tokens. Do not raise it."
        )
    ollama = "Ollama 0.24 cannot load NVFP4.\n" if NVFP4 in plan.types else _OLLAMA
    return "\n".join([_LLAMA_CPP, *(f"{note}\n" for note in notes), ollama])
