"""The Python files that a file imports, and how a user's own win over cr3's of the same names."""

import ast
import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType


def imported(file: Path, root: Path) -> set[Path]:
    """The file, and those below `root` that it imports, in any of its functions and at any depth."""
    found = set()
    waiting = {file}
    while waiting:
        found.add(current := waiting.pop())
        with contextlib.suppress(SyntaxError, ValueError):
            waiting |= {each for each in candidates(current, root) if each.is_file()} - found
    return found


def candidates(file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        for alias in node.names:
            names = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            path = file.parents[level - 1] if level else root
            for name in names if level or names[0] not in sys.stdlib_module_names else ():
                path /= name
                yield from (path.with_suffix(".py"), path / "__init__.py")


@contextlib.contextmanager
def found_first(folder: Path, names: Collection[str], loaded: dict[str, ModuleType]) -> Iterator[None]:
    """Inside, modules of these names come from the folder. `loaded` keeps them from one time to the next."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    ours = take_out()
    sys.modules.update(loaded)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        loaded.update(take_out())
        sys.modules.update(ours)
