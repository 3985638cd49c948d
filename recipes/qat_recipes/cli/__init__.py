"""The entry point of the `qat` command: one line for each error, and no traceback."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

_EXTRA = ("jsonargparse", "transformers", "rich", "filelock", "matplotlib", "jinja2")
_INSTALL = "Install qat-layers with its recipes extra: pip install '.[recipes]' in a clone"


def main(arguments: Sequence[str] | None = None) -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(f"qat: error: the command needs {', '.join(missing)}. {_INSTALL}")
    try:
        from qat_recipes.cli.commands import run

        run(sys.argv[1:] if arguments is None else list(arguments))
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"qat: error: {_one_line(error)}")
    except ModuleNotFoundError as error:
        sys.exit(f"qat: error: this needs {error.name}. {_INSTALL}")
    except KeyboardInterrupt:
        print("qat: interrupted; the same command resumes", file=sys.stderr)
        sys.exit(130)


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split())
