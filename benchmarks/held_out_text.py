"""Write the four kinds of text that docs/results.md reports on, each as short excerpts."""

import argparse
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

EXCERPTS, LENGTH = 24, 800
FORTUNES = Path("/usr/share/games/fortunes")  # Debian's fortunes
SUBJECTS = "art", "education", "humorists", "literature", "people", "science", "wisdom", "work"


def corpora(wikitext: Path) -> dict[str, str]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    quotations = "".join((FORTUNES / name).read_text("utf-8") for name in SUBJECTS)
    return {
        "wiki": wikitext.read_text("utf-8"),
        "manual": "\n".join(dict.fromkeys(topics.values())),
        "python": "\n".join(path.read_text("utf-8") for path in modules),
        "quotations": re.sub(r"(?m)^%$", "", quotations),
    }


def excerpts(text: str) -> str:
    """From evenly spaced places, so that a small sample is not all on one subject."""
    starts = (text.index("\n", len(text) * n // EXCERPTS) + 1 for n in range(EXCERPTS))
    return "\n\n".join(text[start : start + LENGTH].rpartition(" ")[0] for start in starts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="WikiText-2's test.txt.")
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name, text in corpora(given.wikitext).items():
        (given.out / f"{name}.txt").write_text(excerpts(text), "utf-8")
