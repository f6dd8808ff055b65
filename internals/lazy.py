"""Public names for a module whose internals import it, so that it cannot import them back at its top."""

import importlib
from typing import Any


def export(namespace: dict[str, Any], **names_by_module: str) -> None:
    """`export(globals(), data="read_data")` gives the calling module `read_data`, from internals/data.py."""
    homes: dict[str, str] = {}
    for module, names in names_by_module.items():
        homes |= dict.fromkeys(names.split(), module)

    def list_names() -> list[str]:
        return sorted({*namespace, *homes})

    def find(name: str) -> Any:
        if name == "__all__":  # for `from module import *`
            return [each for each in list_names() if not each.startswith("_")]
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        home = importlib.import_module(f".{homes[name]}", __package__)
        return getattr(home, name)

    namespace["__dir__"] = list_names
    namespace["__getattr__"] = find
