"""Tokens from plain text, from JSON Lines, or from a Hugging Face data set."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from qat_recipes.tasks.text_files import opened

_CHUNK = 2**18
_LONGEST_RECORD = 2**26
_FILE_SUFFIXES = (".txt", ".text", ".md", ".raw", ".json", ".jsonl", ".ndjson", ".csv", ".gz")


def is_data_set(source: str) -> bool:
    """Whether `source` names a data set, as NAME[:CONFIG][@SPLIT], and not one file."""
    path = Path(source).expanduser()
    looks_local = path.suffix.lower() in _FILE_SUFFIXES or source.startswith(("/", ".", "~"))
    return not path.is_file() and (
        Path(source.partition("@")[0]).expanduser().is_dir() or not looks_local
    )


def tokens_of(source: str, tokenizer: Any, splits: Sequence[str]) -> Iterator[Sequence[int]]:
    """The tokens, a piece at a time. A token that has no loss comes as ~id."""
    path = Path(source).expanduser()
    if is_data_set(source):
        records = _data_set(source, splits)
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        records = _json_lines(path)
    else:
        yield from _plain(path, tokenizer)
        return
    for where, record in records:
        try:
            yield _record(record, tokenizer)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{source}, {where}: {error}") from None


def _plain(path: Path, tokenizer: Any) -> Iterator[Sequence[int]]:
    blank = True
    with opened(path) as file:
        while piece := file.read(_CHUNK) + file.readline(_CHUNK):
            blank = blank and piece.isspace()
            yield _encode(piece, tokenizer)
    if blank:
        raise ValueError(f"{path} is empty")


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_RECORD), ""), 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(
                    f"{path}, line {number}: each line must be one JSON object of at most 64 "
                    f"MB ({error})"
                ) from None


def _data_set(source: str, splits: Sequence[str]) -> Iterator[tuple[str, Any]]:
    import datasets

    located, _, split = source.partition("@")
    name, _, configuration = located.partition(":")
    try:
        parts = datasets.load_dataset(
            str(Path(name).expanduser()), configuration or None, streaming=True
        )
    except Exception as error:  # the hub and each file format raise their own kinds
        raise ValueError(
            f"{source} is neither a file nor a data set that can be loaded: {error}"
        ) from None
    chosen = next((part for part in ([split] if split else splits) if part in parts), None)
    if chosen is None:
        raise ValueError(
            f"{name} has the splits {', '.join(map(str, parts))}; name one, as in {located}@SPLIT"
        )
    for number, record in enumerate(parts[chosen], 1):
        yield f"row {number}", record


def _record(record: Any, tokenizer: Any) -> Sequence[int]:
    if isinstance(record, dict) and record.get("messages") is not None:
        return _conversation(record["messages"], tokenizer)
    if not (isinstance(record, dict) and isinstance(record.get("text"), str)):
        raise ValueError('a record must have "text", a string, or "messages", a list')
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return _encode(record["text"], tokenizer) + ending if record["text"].strip() else []


def _conversation(messages: Any, tokenizer: Any) -> Sequence[int]:
    """Only the replies have a loss. Each is tokenized apart from its prompt, as in generation."""
    fields = ("role", "content")
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and all(isinstance(m.get(f), str) for f in fields) for m in messages
    ):
        raise ValueError(
            '"messages" must be a list in which each has a "role" and a "content" string'
        )
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("chat messages need a model whose tokenizer has a chat template")
    tokens: list[int] = []
    done = ""
    for reply in (
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and number
    ):
        prompt = tokenizer.apply_chat_template(
            messages[:reply], tokenize=False, add_generation_prompt=True
        )
        whole = tokenizer.apply_chat_template(messages[: reply + 1], tokenize=False)
        if not whole.startswith(prompt):
            raise ValueError(
                "the chat template does not put a reply after its own prompt, so replies "
                "cannot be found"
            )
        # A template that rewrites earlier turns gets the conversation again from its start.
        context = prompt.removeprefix(done)
        tokens += [~token for token in _encode(context, tokenizer)] + _encode(
            whole[len(prompt) :], tokenizer
        )
        done = whole
    if not tokens:
        raise ValueError('a conversation needs a reply with the role "assistant"')
    return tokens


def _encode(text: str, tokenizer: Any) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
