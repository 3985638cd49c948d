"""Parsing the equation of an einsum with two operands."""

from typing import NamedTuple


class Equation(NamedTuple):
    """The indices of each tensor, one character each, with any ellipsis spelled out."""

    a: str
    b: str
    result: str

    @classmethod
    def parse(cls, text: str, a_rank: int, b_rank: int) -> "Equation":
        if not isinstance(text, str):
            raise TypeError(f"equation must be a string such as 'mk,nk->mn'; got {text!r}")
        inputs, arrow, result = text.replace(" ", "").partition("->")
        terms = inputs.split(",")
        letters = "".join([term.replace("...", "", 1) for term in (*terms, result)])
        if len(terms) != 2 or not all(c.isascii() and c.isalpha() for c in letters):
            raise ValueError(f"equation must have two operands, as in 'mk,nk->mn'; got {text!r}")

        spare = [_unnamed(text, *pair) for pair in zip(terms, (a_rank, b_rank), strict=True)]
        # An ellipsis takes characters that no equation can hold, aligned to the right.
        unnamed = "".join([chr(0x100 + i) for i in range(max(spare))])
        a, b = [
            t.replace("...", unnamed[len(unnamed) - n :]) for t, n in zip(terms, spare, strict=True)
        ]
        if not arrow:
            result = "..." + "".join(sorted([c for c in letters if letters.count(c) == 1]))
        result = result.replace("...", unnamed)
        for index in result:
            if result.count(index) > 1 or index not in a + b:
                raise ValueError(
                    f"in {text!r}, {index!r} must be in an operand, and once in the result"
                )
        return cls(a, b, result)


def matrix_order(equation: str, b_rank: int) -> tuple[list[int], int]:
    """The dimensions of b in the order in which it is cast, and how many of the last are summed."""
    a_rank = len(str(equation).replace(" ", "").replace("...", "").partition(",")[0])
    indices = Equation.parse(equation, a_rank, b_rank)
    batch, _, columns, summed = grouped_indices(*indices)
    order = [indices.b.index(index) for index in dict.fromkeys(batch + columns + summed)]
    return order, len(set(summed))


def grouped_indices(a: str, b: str, result: str) -> tuple[list[str], ...]:
    """The batch indices, those of a alone, those of b alone, and the summed ones."""
    return (
        [index for index in a if index in b and index in result],
        [index for index in a if index not in b],
        [index for index in b if index not in a],
        [index for index in a if index in b and index not in result],
    )


def _unnamed(text: str, term: str, rank: int) -> int:
    """How many dimensions the term's ellipsis stands for."""
    named = len(term.replace("...", ""))
    if rank < named or (rank > named and "..." not in term):
        raise ValueError(f"in {text!r}, {term!r} does not fit an operand of {rank} dimensions")
    return rank - named
