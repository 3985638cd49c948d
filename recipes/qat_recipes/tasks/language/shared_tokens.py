"""Tokens that the first rank of a job makes, and every rank maps from disk."""

import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import qat
from qat_recipes import ranks
from qat_recipes.ranks.files import await_file
from qat_recipes.tasks.fingerprints import data_digest, digest
from qat_recipes.tasks.language.sources import Source
from qat_recipes.tasks.language.tokens import Tokens

FOLDER = ".tokens"


def tokens_of(source: Source, length: int, shared: Path | None) -> Tokens:
    """The source's tokens. Several ranks keep them under `shared`, where a later job finds them."""
    if shared is None or not ranks.are_several():
        return Tokens.read(source, length)
    cache = shared / FOLDER
    await_file(folder := cache / ranks.on_first(lambda: _store(source, length, cache)))
    return Tokens.load(folder)


def _store(source: Source, length: int, cache: Path) -> str:
    """The name under which `cache` now holds the tokens."""
    name = _key(source, length)
    if name is None or not _holds(cache / name):
        tokens = Tokens.read(source, length)
        name = name or digest([x for x in vars(tokens).values() if isinstance(x, str | int)])
        if not _holds(cache / name):  # another job may have mapped them
            tokens.save(cache / name)
    return name


def _key(source: Source, length: int) -> str | None:
    """A digest of all that the tokens depend on; None for a stream, which has to be read."""
    if source.files is None or not all(file.is_file() for file in source.files):
        return None
    with tempfile.TemporaryDirectory() as folder:
        source.tokenizer.save_pretrained(folder)
        tokenizer = _contents(sorted(Path(folder).rglob("*")))
    code = _contents(sorted(Path(__file__).parents[1].rglob("*.py")))
    releases = [qat.__version__, *map(version, ("transformers", "tokenizers"))]
    kinds = [type(source).__qualname__, type(source.tokenizer).__qualname__]
    return digest([_contents(source.files), length, tokenizer, kinds, code, releases])


def _contents(paths: list[Path]) -> list[tuple[str, str | None]]:
    return [(path.name, data_digest(str(path))) for path in paths if path.is_file()]


def _holds(folder: Path) -> bool:
    with suppress(OSError, EOFError, ValueError, TypeError):
        return Tokens.load(folder).is_intact()
    return False
