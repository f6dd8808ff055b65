"""--reward FILE:FUNCTION: loading the user's function, calling it, and checking what it returns."""

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cr3.data.records import with_numbers
from cr3.errors import UserError
from rewards import accuracy_reward
from tasks import Question

MODULE = "cr3_own_reward"
LARGEST = 1e15  # Eq. 1 squares rewards in fp32
EXAMPLE = '{"reward": 1.5, "accuracy": 1.0}'


@dataclass(frozen=True)
class OwnReward:
    spec: str

    @property
    def file(self) -> Path:
        return file_of(self.spec)

    def __call__(self, texts: Sequence[Sequence[str]], questions: Sequence[Question]) -> list[list[dict[str, float]]]:
        """The terms of each completion of each question."""
        return [[score(self.spec, text, each) for text in group] for group, each in zip(texts, questions, strict=True)]


def check(spec: str) -> None:
    """Load the function afresh, at the start of a run."""
    load.cache_clear()
    load(spec)


def file_of(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser()


@functools.cache
def load(spec: str) -> Callable[[str, dict[str, Any]], Any]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(f"--reward {spec}: give FILE:FUNCTION, such as my_reward.py:reward")
    path = file_of(spec)
    if not path.is_file():
        raise UserError(f"--reward {spec}: there is no file {path}")
    try:
        defined = run_file(path.absolute())
    except (Exception, SystemExit) as error:
        raise UserError(f"--reward {spec}: loading the file raised {explain(error)}") from error
    function = defined.get(name)
    if not callable(function):
        functions = [key for key, value in defined.items() if inspect.isfunction(value) and value.__module__ == MODULE]
        raise UserError(f"--reward {spec}: {path} has no function {name}; it has {', '.join(functions) or 'none'}")
    try:
        inspect.signature(function).bind("completion", {})
    except TypeError as error:
        raise UserError(f"--reward {spec}: it is called as {name}(completion, row) ({error})") from None
    return function


def run_file(path: Path) -> dict[str, Any]:
    """The names that a Python file defines. It may import its neighbours."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return vars(module)


def explain(error: BaseException) -> str:
    """The error, and the last line of the user's file that it passed through."""
    said = f"{type(error).__name__}: {error}"
    file = getattr(sys.modules.get(MODULE), "__file__", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{said} (line {frames[-1].lineno}: {frames[-1].line})" if frames else said


def score(spec: str, completion: str, question: Question) -> dict[str, float]:
    """The function's terms. Where it gives no accuracy, that is Eq. 3's. A fault ends the run, on every rank."""

    def stop(problem: str) -> UserError:
        return UserError(f"{question.source}: {spec} {problem}. The completion was {completion[:500]!r}")

    function = load(spec)
    try:
        returned = function(completion, with_numbers(question.columns))  # a copy, so that it may change its row
    except (Exception, SystemExit) as error:
        raise stop(f"raised {explain(error)}") from error
    try:
        terms = read_terms(returned)
    except ValueError as error:
        raise stop(f"returned {error}") from None
    if "accuracy" not in terms:
        if not question.answer:
            raise stop(f'returned no "accuracy", and the row has no answer to take it from; return one like {EXAMPLE}')
        terms["accuracy"] = max(accuracy_reward(completion, answer) for answer in question.answers)
    return terms


def read_terms(returned: Any) -> dict[str, float]:
    """A term that is None does not apply to this completion.

    >>> read_terms({"reward": 2, "accuracy": True, "distance": None})
    {'reward': 2.0, 'accuracy': 1.0}
    """
    if not isinstance(returned, Mapping) or returned.get("reward") is None:
        raise ValueError(f'{repr(returned)[:200]}, and must return a dict with a "reward", like {EXAMPLE}')
    terms = {str(name): as_number(name, value) for name, value in returned.items() if value is not None}
    if not 0 <= terms.get("accuracy", 0) <= 1:
        raise ValueError(f'{terms["accuracy"]} as "accuracy", which must be from 0 to 1')
    return terms


def as_number(name: str, value: Any) -> float:
    """From Python's, NumPy's or torch's numbers."""
    problem = f'{repr(value)[:200]} as "{name}", which must be a finite number under {LARGEST:.0e}'
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise ValueError(problem) from None
    if isinstance(value, str | bytes) or not abs(number) < LARGEST:
        raise ValueError(problem)
    return number
