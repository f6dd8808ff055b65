"""The top level is the paper, and imports go one way."""

import ast
import graphlib

from helpers import ROOT

ROWS = [  # a part may import from the rows above its own, and from its own row if that makes no circle
    "cr3 cr3.errors cr3.stopping cr3.rounding cr3.clock grpo rewards mixer tasks",
    "cr3.data cr3.stored cr3.outputs cr3.fsdp cr3.sharding cr3.launch cr3.reading",
    "cr3.model",
    "policy rollout",
    "cr3.fast cr3.greedy",
    "cr3.training cr3.evaluation cr3.filtering cr3.own_reward",
    "cr3.report",
    "train evaluate filter_data ask scenes cr3.__main__",
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row.split()}
FILES = [*(file for file in ROOT.glob("*.py") if file.stem != "test_core"), *ROOT.glob("cr3/**/*.py")]
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in FILES}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in MODULES else node.module


def part_of(module):
    return ".".join(module.split(".")[:2])


def test_the_top_level_is_the_paper():
    expected = "grpo rewards tasks mixer filter_data train evaluate test_core policy rollout ask scenes"
    assert {file.stem for file in ROOT.glob("*.py")} == set(expected.split())


def test_imports_go_one_way():
    tools = {file.stem for file in ROOT.glob("tools/*.py")}
    modules, parts = {}, {}
    for module, file in MODULES.items():
        imported = set(imports_of(file))
        assert not imported & tools, module
        modules[module] = imported & MODULES.keys()
        parts.setdefault(part_of(module), set()).update(set(map(part_of, modules[module])) - {part_of(module)})
        for other in modules[module]:
            assert ROW_OF[part_of(other)] <= ROW_OF[part_of(module)], f"{module} imports {other}"
    for graph in (modules, parts):
        graphlib.TopologicalSorter(graph).prepare()  # raises at a circle
