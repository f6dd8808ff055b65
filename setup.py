"""Builds the flat checkout into one package, so that an install adds no top-level module but `cr3`.

The scripts import each other by bare name. The copies in the wheel import the same names from `cr3`.
"""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FILES = [
    path for path in Path().glob("*.py") if path.stem not in ("setup", "conftest") and not path.stem.startswith("test_")
]
FILES.append(Path("tools/report.py"))
NAMES = "|".join(path.stem for path in FILES)


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            raise SystemExit("cr3 has no editable install: run the scripts in the checkout, or install without -e")
        package = Path(self.build_lib) / "cr3"
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text('"""CR³: GRPO for compositional reasoning in vision-language models."""\n')
        for path in FILES:
            text = re.sub(rf"(?m)^( *)from ({NAMES}) import ", r"\1from cr3.\2 import ", path.read_text("utf-8"))
            text = re.sub(rf"(?m)^( *)import ({NAMES})$", r"\1from cr3 import \2", text)
            text = re.sub(r"(?m)^sys\.path\.insert.*\n", "", text)
            (package / ("__main__.py" if path.stem == "cli" else path.name)).write_text(text, "utf-8")

    def get_source_files(self) -> list[str]:
        return [*map(str, FILES), "requirements.txt"]


if __name__ == "__main__":
    setup(packages=["cr3"], package_dir={"cr3": "."}, cmdclass={"build_py": BuildPackage})
