"""The checkpoint that a model was loaded from, whose other contents an export keeps."""

import json
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from qat._utils import compat
from qat.exporting.decoding import Decoder
from qat.exporting.folder import MANIFEST, README

# Weights in any form, and what describes them or their training: beside the new weights, these
# would be stale, and some runtimes would prefer them.
_STALE = (
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.distcp"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.nemo"),
    *("params.json", "adapter_config.json", "trainer_state.json", "recipe.yaml", "*quant*.json"),
    *(".*", MANIFEST, "README.qat.md"),
)
# Further chat templates, and sentence-transformers' numbered steps, such as 1_Pooling.
_SUBFOLDERS = ("additional_chat_templates", "[0-9]_*")
_TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "spiece.model", "sentencepiece*", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_CHAT_TEMPLATES = "*chat_template*"
_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Source:
    """A checkpoint on disk.

    Attributes:
        name: The folder or the Hub repository, as `from_pretrained` was given it.
        folder: Where it lies, which for a repository is in the Hub's cache.
        config: Its config.
    """

    name: str
    folder: Path
    config: Any

    @classmethod
    def of(cls, pretrained: Any) -> Self | None:
        """Where the model's weights came from. None if from nowhere, or if that is gone."""
        from transformers.utils import cached_file

        if not (name := str(pretrained.name_or_path)) or not compat.was_loaded(pretrained):
            return None
        try:
            folder = Path(cached_file(name, "config.json", local_files_only=True) or "").parent
            return cls(name, folder, _read_config(folder, pretrained))
        except (OSError, ValueError):
            warnings.warn(
                f"cannot read {name}, which the model was loaded from, so the export has none of "
                "its other tensors and files",
                stacklevel=2,
            )
            return None

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype | None]:
        """Each tensor's name, with its dtype if that is a float of 16 or 32 bits."""
        stored = {
            key: _FLOAT_DTYPES.get(file.get_slice(key).get_dtype())
            for key, file in self._files.items()
        }
        if not self.quantization:
            return stored
        decoded = dict.fromkeys(self.decoder.decoded, self.config.dtype or torch.bfloat16)
        return {key: decoded.get(key) or stored[key] for key in self.decoder.keys}

    @property
    def quantization(self) -> dict[str, Any] | None:
        """Its `quantization_config`. With one, `dtypes` and `read` give the tensors decoded."""
        parts = self.config, self.config.get_text_config()
        return next(filter(None, (getattr(x, "quantization_config", None) for x in parts)), None)

    @cached_property
    def decoder(self) -> Decoder:
        """What decodes a quantized checkpoint."""
        files = self._files
        return Decoder(self.quantization or {}, files, lambda key: files[key].get_tensor(key))

    def read(self, key: str) -> Tensor:
        """One tensor, mapped from its file."""
        if self.quantization:
            return self.decoder.tensor(key).to(self.dtypes[key])
        return self._files[key].get_tensor(key)

    def copy_files(self, destination: Path, tokenizer: Any) -> None:
        """Copy all but the weights. The tokenizer's files are left if `tokenizer` is another."""
        self._download_files()
        left = (*_STALE, *self._replaced_by(tokenizer))
        for entry in self.folder.iterdir():
            if any(fnmatch(entry.name, pattern) for pattern in left) or _is_export(entry):
                continue
            if entry.name == README:
                if not _is_export(self.folder):
                    shutil.copyfile(entry, destination / "README.source.md")
            elif entry.is_file():
                shutil.copyfile(entry, destination / entry.name)
            elif any(fnmatch(entry.name, pattern) for pattern in _SUBFOLDERS):
                shutil.copytree(entry, destination / entry.name, copy_function=shutil.copyfile)

    @cached_property
    def _files(self) -> dict[str, Any]:
        from safetensors import safe_open

        index = self.folder / "model.safetensors.index.json"
        paths = list(self.folder.glob("model.safetensors"))
        if not paths and index.is_file():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            paths = [self.folder / Path(name).name for name in sorted(names)]
        files = [safe_open(path, "pt") for path in paths]
        return {key: file for file in files for key in file.offset_keys()}

    def _download_files(self) -> None:
        """Loading a model from the Hub fetches its config and weights, and not its processors."""
        from huggingface_hub import snapshot_download

        if Path(self.name).is_dir():
            return
        # The Hub warns if no file matches, and the config always does.
        steps = ["config.json", *(f"{pattern}/*" for pattern in _SUBFOLDERS)]
        with suppress(OSError):  # offline, the cache has all that can be had
            for patterns in ({"ignore_patterns": [*_STALE, "*/*"]}, {"allow_patterns": steps}):
                snapshot_download(self.name, revision=self.folder.name, **patterns)  # type: ignore[call-overload]

    def _replaced_by(self, tokenizer: Any) -> tuple[str, ...]:
        """The patterns of those files that would override what `tokenizer` saves."""
        from transformers import AutoTokenizer

        if tokenizer is None:
            return ()
        try:
            own: Any = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError):
            return (*_TOKENIZER_FILES, _CHAT_TEMPLATES)
        given = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        ours, theirs = ((x.get_vocab(), x.special_tokens_map) for x in (given, own))
        files = () if ours == theirs else _TOKENIZER_FILES
        # A processor has a template of its own, which a tokenizer does not save.
        keeps_template = given is tokenizer and given.chat_template == own.chat_template
        return files if keeps_template else (*files, _CHAT_TEMPLATES)


def _is_export(path: Path) -> bool:
    return (path / MANIFEST).exists()


def check_not_grown(model: Any) -> None:
    """Raise ValueError if the source's tokenizer may lack tokens that were added since."""
    if (source := Source.of(model)) is None:
        return
    configs = source.config, model.config
    before, now = (getattr(x.get_text_config(), "vocab_size", 0) for x in configs)
    if now > before:
        raise ValueError(
            f"the vocabulary has grown from {before} to {now} tokens, so the tokenizer of "
            f"{source.name} may lack some; pass the one that training used as tokenizer="
        )


def _read_config(folder: Path, pretrained: Any) -> Any:
    from transformers import AutoConfig

    values = json.loads((folder / "config.json").read_bytes())
    # The model's own class reads it if it can, since that may be remote code.
    if values.get("model_type") == pretrained.config.model_type:
        return type(pretrained.config).from_pretrained(folder)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)
