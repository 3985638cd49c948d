"""The entry point of the `qat` command: one line for each error, and no traceback."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

_EXTRA = ("jsonargparse", "transformers", "rich", "filelock", "matplotlib", "jinja2")
_LOADED_LATER = ("docstring_parser", "peft", "datasets", "pandas", "pyarrow", "PIL", "timm")
_INSTALL = "Install qat-layers with its recipes extra: pip install '.[recipes]' in a clone"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or with the process's own."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(f"qat: error: the command needs {', '.join(missing)}. {_INSTALL}")
    if "--debug" in given:
        return _run([argument for argument in given if argument != "--debug"])
    try:
        _run(given)
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"qat: error: {_one_line(error)}")
    except ModuleNotFoundError as error:
        if "pip install" in str(error):  # qat has named the extra
            sys.exit(f"qat: error: {error}")
        advice = f". {_INSTALL}" if error.name in _LOADED_LATER else ", which is not installed"
        sys.exit(f"qat: error: this needs {error.name}{advice}")
    except KeyboardInterrupt:
        print("qat: interrupted; the same command resumes", file=sys.stderr)
        sys.exit(130)


def _run(arguments: list[str]) -> None:
    from qat_recipes.cli.commands import run  # needs the extra

    run(arguments)


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split())
