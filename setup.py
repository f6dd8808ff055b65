"""Builds the flat checkout into one package, so that an install adds no top-level module but `cr3`.

The scripts import each other by bare name. The copies in the wheel import the same names from `cr3`.
"""

import ast
from collections.abc import Collection
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

TOOLS = ("report.py", "lesson.py", "random_models.py")


def package_files() -> dict[Path, Path]:
    """Each source file, and its place in the package."""
    files = {}
    for path in Path().glob("*.py"):
        if path.stem not in ("setup", "conftest") and not path.stem.startswith("test_"):
            files[path] = path
    for path in Path("internals").rglob("*.py"):
        files[path] = path
    for name in TOOLS:
        files[Path("tools", name)] = Path(name)
    files[Path("cli.py")] = Path("__main__.py")
    return files


def rewrite(source: str, ours: Collection[str]) -> str:
    """The source with its imports of our modules taken from `cr3`. Line numbers stay, for tracebacks."""
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    statements.sort(key=lambda node: (node.lineno, node.col_offset), reverse=True)
    for node in statements:
        replacement = in_package(node, ours)
        if replacement is None:
            continue
        first = node.lineno - 1
        last = (node.end_lineno or node.lineno) - 1
        line = lines[first][: node.col_offset] + replacement.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [line] + [b"\n"] * (last - first)
    return b"".join(lines).decode()


def in_package(node: ast.stmt, ours: Collection[str]) -> str | None:
    """What this statement becomes, or None if it stays."""
    if isinstance(node, ast.ImportFrom) and node.level == 0 and top_name(node.module or "") in ours:
        return ast.unparse(ast.ImportFrom(f"cr3.{node.module}", node.names, 0))
    if isinstance(node, ast.Import) and any(top_name(alias.name) in ours for alias in node.names):
        return "; ".join(import_in_package(alias, ours) for alias in node.names)
    if isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path.insert("):  # how a tool finds the checkout
        return "pass"
    return None


def import_in_package(alias: ast.alias, ours: Collection[str]) -> str:
    if top_name(alias.name) not in ours:
        return f"import {ast.unparse(alias)}"
    if alias.asname:
        return f"import cr3.{alias.name} as {alias.asname}"
    return f"import cr3.{alias.name}; from cr3 import {top_name(alias.name)}"


def top_name(module: str) -> str:
    return module.partition(".")[0]


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            raise SystemExit("cr3 has no editable install: run the scripts in the checkout, or install without -e")
        package = Path(self.build_lib) / "cr3"
        files = package_files()
        ours = {Path(place.parts[0]).stem for place in files.values()}
        for path, place in files.items():
            target = package / place
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(rewrite(path.read_text("utf-8"), ours), "utf-8")
        (package / "__init__.py").write_text('"""CR³: GRPO for vision-language models."""\n', "utf-8")

    def get_source_files(self) -> list[str]:
        return [*map(str, package_files()), "requirements.txt"]


if __name__ == "__main__":
    setup(packages=["cr3"], package_dir={"cr3": "."}, cmdclass={"build_py": BuildPackage})
