"""Optional libraries: importing one that is needed, and acting when the program imports one."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def require(name: str, extra: str) -> Any:
    """Import the module `name`, or say which of this package's extras installs it.

    Args:
        name: The module's full name.
        extra: The extra of `qat-layers` that has it.

    Returns:
        The module.

    Raises:
        ModuleNotFoundError: It is not installed, or one that it imports is not.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the package {error.name}; install qat's extra {extra!r}, as with "
            f"pip install '.[{extra}]' in a clone",
            name=error.name,
        ) from None


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module `name`: now if it has been imported, or else when it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find one module, and adds a step to its loader."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = [
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        ]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self.action(module)

            spec.loader.exec_module = execute_then_act
        return spec
