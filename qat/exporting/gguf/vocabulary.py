"""A tokenizer as GGUF metadata. llama.cpp has tokenizers of its own, so ours must match one."""

import json
import re
from typing import Any, NamedTuple

from qat._utils.imports import require

_SPACE = "▁"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _SUFFIXES + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN2 = _SUFFIXES + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN35 = _SUFFIXES + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _BLANKS
)
# llama.cpp's names for byte-level pre-tokenizers: by how they split text, and by whether a piece
# that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN35, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
}
# SentencePiece's pipelines, each with where it adds a space: before every run of ordinary text,
# only at the very start, or never.
_ADDS_SPACE = {
    ("prefix", "mark spaces"): "always",
    ("prefix first", "mark spaces"): "first",
    ("mark spaces",): "never",
    ("mark spaces", "split at spaces"): "never",  # by then there are none to split at
}
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class Vocabulary(NamedTuple):
    """A tokenizer in the file's terms.

    Attributes:
        metadata: The keys under `tokenizer.ggml`.
        chat_template: As `GGUFWriter.add_chat_template` takes it, or None.
        caveats: Sentences on the text that llama.cpp tokenizes differently.
    """

    metadata: dict[str, Any]
    chat_template: str | list[dict[str, str]] | None
    caveats: list[str]


def vocabulary(tokenizer: Any, model: Any) -> Vocabulary:
    """Describe a model's tokenizer. Raises ValueError if llama.cpp has none like it."""
    if tokenizer is None:
        raise ValueError("a GGUF file holds its tokenizer, and the model has none; pass tokenizer=")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"cannot read a {type(tokenizer).__name__}; pass a tokenizer= that the tokenizers "
            "library backs"
        )
    source = json.loads(tokenizer.backend_tokenizer.to_str())
    bpe = source["model"]
    if bpe["type"] != "BPE" or bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"]:
        raise ValueError(
            f"the GGUF exporter covers byte-level and SentencePiece BPE, not this {bpe['type']}"
        )
    if not bpe["merges"]:
        raise ValueError("the tokenizer has no merges, which llama.cpp needs; pass the model's own")
    steps = (*_steps(source["normalizer"]), *_steps(source["pre_tokenizer"]))
    caveats = []
    if steps[:1] == ("NFC",):
        steps = steps[1:]
        caveats.append("llama.cpp does not normalize Unicode, so give it text in NFC.")
    is_sentencepiece = steps in _ADDS_SPACE and bpe["byte_fallback"] and not bpe["ignore_merges"]
    tokens, types = _tokens(source, model.config.get_text_config().vocab_size, is_sentencepiece)
    merges = [" ".join(pair) for pair in bpe["merges"]]
    if is_sentencepiece:
        # llama.cpp has no "first". Chats start with a special token, so for them it is "never".
        where = _ADDS_SPACE[steps]
        adds = where == "always" or (where == "first" and not tokenizer.chat_template)
        keys = {"model": "llama", "scores": _scores(source, tokens), "add_space_prefix": adds}
        if model.config.get_text_config().model_type == "gemma4_text":
            keys["merges"] = merges  # Ollama reads these for it, and not the scores
        if adds:
            caveats.append(
                "llama.cpp adds a space at the start of a text and after each special token, "
                "even where this tokenizer adds none."
            )
        elif where == "first":
            caveats.append("Outside a chat, start a prompt with a space, as this tokenizer would.")
    elif pre := _PRE_TOKENIZERS.get((steps, bpe["ignore_merges"])):
        keys = {"model": "gpt2", "pre": pre, "merges": merges}
        if pre == "tekken":
            caveats.append(
                "llama.cpp splits words at combining marks, as in Devanagari, and this tokenizer "
                "does not."
            )
    else:
        raise ValueError(
            f"the GGUF exporter knows no tokenizer of llama.cpp's with the steps {list(steps)} and "
            f"ignore_merges={bpe['ignore_merges']}; it knows SentencePiece with byte fallback, and "
            f"{', '.join(_PRE_TOKENIZERS.values())}"
        )
    keys |= {"tokens": tokens, "token_type": types} | _special_ids(tokenizer, model, len(tokens))
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    return Vocabulary(keys, template, caveats)


def _steps(step: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does. A step that we do not know is given whole."""
    match step:
        case None:
            return []
        case {"normalizers": inner} | {"pretokenizers": inner}:
            return [name for part in inner for name in _steps(part)]
        case {"type": "NFC"}:
            return ["NFC"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["words", "bytes"] if splits else ["bytes"]
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"pattern": {"String": " "}, "type": "Split", "invert": False}:
            return ["split at spaces"]
        case {"pattern": {"String": " "}, "type": "Replace", "content": "▁"}:
            return ["mark spaces"]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prefix"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            prefix = {"always": ["prefix"], "first": ["prefix first"], "never": []}[scheme]
            return [*prefix, "mark spaces"]
    return [json.dumps(step)]


def _tokens(source: Any, size: int, is_sentencepiece: bool) -> tuple[list[str], list[int]]:
    """The text and the type of each row of the embedding."""
    kinds, learned = require("gguf", "gguf").TokenType, source["model"]["vocab"]
    if (needed := max(learned.values()) + 1) > size:
        raise ValueError(f"the tokenizer has {needed} tokens and the model {size}; pass its own")
    rows = {
        number: (text, kinds.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else kinds.NORMAL)
        for text, number in learned.items()
    }
    for token in source["added_tokens"]:
        text = token["content"]
        if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if token[flag]]:
            raise ValueError(
                f"llama.cpp would not follow {flags[0]}=True of the token {text!r}; add it without"
            )
        if token["special"]:
            rows[token["id"]] = text, kinds.CONTROL
        # Gemma lists its runs of spaces here too. Merges make them, and they print as spaces.
        elif not (is_sentencepiece and _SPACE in text and text in learned):
            rows[token["id"]] = text, kinds.USER_DEFINED
    # Embeddings are often padded, and a text model may lack the row of an image's token.
    filled = [rows.get(number) or (f"[PAD{number}]", kinds.UNUSED) for number in range(size)]
    return [text for text, _ in filled], [int(kind) for _, kind in filled]


def _scores(source: Any, tokens: list[str]) -> list[float]:
    """llama.cpp joins whichever neighbours make the token with the highest score."""
    learned, merges = source["model"]["vocab"], source["model"]["merges"]
    pairs, added = set(map(tuple, merges)), {token["content"] for token in source["added_tokens"]}
    for text in learned.keys() - added:
        for pair in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if pair[0] in learned and pair[1] in learned and pair not in pairs:
                raise ValueError(
                    f"llama.cpp would join {pair}, which this tokenizer does not merge; it takes "
                    "a vocabulary with byte fallback only as SentencePiece trains it"
                )
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _special_ids(tokenizer: Any, model: Any, size: int) -> dict[str, Any]:
    """The tokens that start and stop a text, and whether the tokenizer adds them."""
    configured = getattr(model.generation_config, "eos_token_id", None)
    listed = configured if isinstance(configured, list | tuple) else [configured]
    named = dict.fromkeys([tokenizer.eos_token_id, *listed])
    stops = [stop for stop in named if stop is not None and stop < size]
    if not 0 < len(stops) <= len(_STOP_KEYS):
        raise ValueError(
            f"GGUF holds one to three tokens that end generation, not {stops}; set the "
            "tokenizer's eos_token and the generation config's eos_token_id"
        )
    # Tokenizers say this in several places, so see what this one does.
    plain, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    start = framed.index(plain[0])
    before, after = framed[:start], framed[start + len(plain) :]
    if len(before) > 1 or after not in ([], stops[:1]):
        raise ValueError(
            f"the tokenizer puts {before} before a text and {after} after it; llama.cpp can add "
            "only one token before, and the eos_token after"
        )
    bos = before[0] if before else tokenizer.bos_token_id
    ids = dict(zip(_STOP_KEYS, stops, strict=False)) | {
        "bos_token_id": stops[0] if bos is None else bos,  # else llama.cpp takes token 1 or 11
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
    }
    ids = {key: number for key, number in ids.items() if number is not None and number < size}
    return ids | {"add_bos_token": bool(before), "add_eos_token": bool(after)}
