"""Describes a checkout's public names, for test_released.py.

python tests/released.py CHECKOUT > tests/released-0.1.json      # CHECKOUT is at commit 9a59c30
"""

import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (name.id for name in ast.walk(target) if isinstance(name, ast.Name))


def arguments(function):
    """Such as ["logp", "*", "clip=0.2"]."""
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    found = [str(p) for p in plain]
    keyword_only = [n for n, p in enumerate(plain) if p.kind == p.KEYWORD_ONLY]
    return found[: keyword_only[0]] + ["*"] + found[keyword_only[0] :] if keyword_only else found


def describe(checkout):
    """Each name with its arguments, or with None if it is not called; and each command's flags."""
    sys.path[:0] = [str(checkout), str(checkout / "tools")]
    names, flags = {}, {}
    for file in [*sorted(checkout.glob("*.py")), *sorted(checkout.glob("tools/*.py"))]:
        if file.stem in ("setup", "conftest", "test_core"):
            continue
        module, tree = importlib.import_module(file.stem), ast.parse(file.read_text())
        for name in defined_in(tree.body):
            value = getattr(module, name)
            names[f"{file.stem}.{name}"] = arguments(value) if inspect.isfunction(inspect.unwrap(value)) else None
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            kind = getattr(module, node.name)
            names[f"{file.stem}.{node.name}"] = arguments(kind)
            for method in (each.name for each in node.body if isinstance(each, ast.FunctionDef)):
                value = getattr(kind, method)
                if not method.startswith("__"):
                    names[f"{file.stem}.{node.name}.{method}"] = arguments(value) if callable(value) else None
        if found := re.findall(r'(?:add|add_argument)\(\s*"(--[a-z0-9-]+)"', file.read_text()):
            flags[str(file.relative_to(checkout))] = found
    flags["train.py"] = [
        f"--{name.replace('_', '-')}" for name in sys.modules["settings"].Settings.__dataclass_fields__
    ]
    return {"names": names, "flags": flags}


if __name__ == "__main__":
    sections = []
    for title, entries in describe(Path(sys.argv[1]).resolve()).items():
        body = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        sections.append(f'  "{title}": {{\n{body}\n  }}')
    print("{\n" + ",\n".join(sections) + "\n}")
