"""What one layer keeps within `qat.cached_weights`, and what that rests on."""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from qat._utils import compat
from qat.ops import writes
from qat.ops.amax import Phase
from qat.ops.compact import CompactTensor
from qat.ops.contents import Floats
from qat.ops.quantizer import Quantizer, phase_of
from qat.ops.reuse import stream_of


class Sources:
    """All that a kept result is worked out from.

    Attributes:
        tensors: The parameters and buffers that it reads.
        can_keep: False once it is known to come from something that cannot be watched.
        keeps_codes: Whether the result can be kept packed, and so may come from a compact weight.
        is_compact: Whether it does.
    """

    __slots__ = (
        *("_names", "_probes", "_tables", "_values"),
        *("can_keep", "is_compact", "keeps_codes", "tensors"),
    )

    def __init__(self, keeps_codes: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.keeps_codes, self.is_compact = keeps_codes, False
        self.can_keep = True
        # Apart, so that `in_place` runs no Python for each: it is called at each use.
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._probes: list[tuple[Callable[[], object], object]] = []

    def entry(self, table: dict[str, Any], name: str) -> Any:
        """Return what `table` holds under `name`, or None. It must go on holding that object."""
        pairs = zip(self._tables, self._names, strict=True)
        if not any(table is other and name == known for other, known in pairs):
            self._tables.append(table)
            self._names.append(name)
            self._values.append(table.get(name))
        return table.get(name)

    def probe(self, read: Callable[[], object]) -> None:
        """Add a function, which must go on returning an equal value."""
        self._probes.append((read, read()))

    def in_place(self) -> bool:
        """Whether each entry and each probe gives what it gave."""
        if not all(map(is_, map(dict.get, self._tables, self._names), self._values)):
            return False
        return not self._probes or all(read() == value for read, value in self._probes)

    def tensor(self, x: Tensor | None) -> None:
        """Add a parameter, or the one that `x` views. Any other tensor is new at each call."""
        if isinstance(x, CompactTensor):
            # A write replaces `contents`. A cast kept beside codes would double the memory.
            contents = self.entry(vars(self.entry(vars(x), "memory")), "contents")
            self.can_keep &= self.keeps_codes and isinstance(contents, Floats)
            self.is_compact = True
            return
        if x is not None and type(x) is not nn.Parameter:
            x = compat.view_base(x)
        if type(x) is nn.Parameter and (x.is_cpu or x.is_cuda):
            self._add(x)
        else:
            self.can_keep = False

    def parameter(self, module: nn.Module, name: str) -> None:
        """Add the parameter that `module` has under `name`, unless something computes that."""
        self.tensor(self.entry(compat.parameter_table(module), name))

    def quantizer(self, quantizer: Quantizer | None, layer: Any, phase: Phase) -> None:
        """Add a quantizer of `layer`, whose calls are then to be left out."""
        if quantizer is None:
            return
        self.entry(vars(quantizer), "is_precast")
        self.can_keep &= self.entry(vars(quantizer), "is_repeatable")
        if quantizer.stored is not None:
            self.can_keep &= phase == "eval"  # or else each call updates its amax
            self._add(self.entry(compat.buffer_table(layer), quantizer.stored.buffer))

    def _add(self, x: Tensor) -> None:
        if not any(x is other for other in self.tensors):
            self.tensors.append(x)


class _Entry(NamedTuple):
    settings: object
    sources: Sources
    snapshot: writes.Snapshot
    value: Any


class WeightCache:
    """Results by key. Each is checked at each use against its sources and its `settings`.

    Attributes:
        blocks: How many blocks of `qat.cached_weights` hold it open.
    """

    def __init__(self) -> None:
        self.blocks = 0
        self._entries: dict[object, _Entry] = {}
        self._unseen_writes: list[Tensor] = []

    def open(self) -> None:
        """Enter a block."""
        with writes.lock:
            self.blocks += 1

    def close(self) -> list[Tensor]:
        """Leave a block. After the last, any flag that is true tells of a stale result."""
        with writes.lock:
            self.blocks -= 1
            if self.blocks:
                return []
            self.clear()
            flags, self._unseen_writes = self._unseen_writes, []
        return flags

    def find(self, key: object, settings: object) -> Any:
        """What is kept under `key`, if it was made with equal settings and still holds; or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        earlier, sources, snapshot, value = entry
        return value if earlier == settings and sources.in_place() and snapshot.holds() else None

    def fill(
        self, key: object, settings: object, sources: Sources, compute: Callable[[], Any]
    ) -> Any:
        """Keep and return what `compute` makes of `sources`. None if that cannot be kept."""
        with writes.lock:
            if (value := self.find(key, settings)) is not None:
                return value  # another thread has just made it
            self._drop(key)
            if not (self.blocks and sources.can_keep and writes.mark(sources.tensors)):
                return None
            with writes.Snapshot(sources.tensors) as snapshot:
                value = compute()
            self._entries[key] = _Entry(settings, sources, snapshot, value)
        return value

    def of_weight(
        self,
        quantizer: Quantizer,
        layer: Any,
        weight: Tensor,
        settings: object,
        compute: Callable[[], Any],
    ) -> Any:
        """What `compute` gives, which reads nothing but `weight` and its quantizer."""
        sources, phase = Sources(), phase_of(layer)
        sources.tensor(weight)
        if not sources.can_keep:
            return compute()
        settings = settings, phase, writes.place_of(weight), stream_of(weight)
        if (value := self.find(quantizer, settings)) is None:
            sources.quantizer(quantizer, layer, phase)
            value = self.fill(quantizer, settings, sources, compute)
        return compute() if value is None else value

    def clear(self) -> None:
        """Drop all that is kept."""
        with writes.lock:
            for key in list(self._entries):
                self._drop(key)

    def _drop(self, key: object) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._unseen_writes += entry.snapshot.end()
