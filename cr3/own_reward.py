"""--reward and --batch-reward, FILE:FUNCTION: loading the user's function, calling it, and checking what it returns."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from cr3 import SCRIPTS, stopping
from cr3.data.images import load_image
from cr3.data.records import with_numbers
from cr3.errors import UserError
from cr3.reading.values import accepted, in_tags
from rewards import accuracy_reward
from tasks import Question

MODULE = "cr3_own_reward"
LARGEST = 1e15  # Eq. 1 squares rewards in fp32
EXAMPLE = '{"reward": 1.5, "accuracy": 1.0}'
IMAGES = "pil_images"

Terms = dict[str, float]


class OwnReward:
    def __init__(self, spec: str, takes_batches: bool) -> None:
        self.spec = spec
        self.takes_batches = takes_batches
        flag = f"--{'batch-' * takes_batches}reward {spec}"
        file, _, name = spec.rpartition(":")
        if not file or not name.isidentifier():
            raise UserError(f"{flag}: give FILE:FUNCTION, such as my_reward.py:reward")
        self.file = Path(file).expanduser().absolute()
        if not self.file.is_file():
            raise UserError(f"{flag}: there is no file {file}")
        self.names = neighbours_of(self.file)
        self.loaded: dict[str, types.ModuleType] = {}  # those of them that it has imported

        module = sys.modules[MODULE] = types.ModuleType(MODULE)
        module.__file__ = str(self.file)
        before = set(sys.modules)
        with self.running(lambda problem: f"{flag}: loading the file {problem}"):
            exec(compile(self.file.read_bytes(), self.file, "exec"), vars(module))
        new = {name: sys.modules[name] for name in sys.modules.keys() - before}
        self.files = [self.file, *files_from(self.file.parent, new | self.loaded)]
        self.function: Any = getattr(module, name, None)
        if not callable(self.function):
            own = [key for key, value in inspect.getmembers(module, inspect.isfunction) if value.__module__ == MODULE]
            raise UserError(f"{flag}: {file} has no function {name}; it has {', '.join(own) or 'none'}")
        try:
            inspect.signature(self.function).bind("completion", {})
        except TypeError as error:
            arguments = "completions, rows" if takes_batches else "completion, row"
            raise UserError(f"{flag}: it is called as {name}({arguments}) ({error})") from None

    def __call__(
        self, texts: Sequence[Sequence[str]], questions: Sequence[Question], bare: bool = False
    ) -> list[list[Terms]]:
        """The terms of each completion of each question. With `bare`, an answer is right without its tags too."""
        completions = [text for group in texts for text in group]
        asked = [question for group, question in zip(texts, questions, strict=True) for _ in group]
        decode = functools.lru_cache(maxsize=8)(load_image)  # once a group
        rows = (Row(question, decode) for question in asked)
        if self.takes_batches:
            returned = self.of_batch(completions, list(rows), asked)
        else:
            returned = self.of_each(completions, rows, asked)
        scores = map(functools.partial(self.checked, bare=bare), returned, completions, asked)
        return [[next(scores) for _ in group] for group in texts]

    def of_each(self, completions: list[str], rows: Iterator["Row"], asked: list[Question]) -> list[Any]:
        returned: list[Any] = []
        with self.running(lambda problem: self.blamed(problem, completions[len(returned)], asked[len(returned)])):
            for completion, row in zip(completions, rows, strict=True):
                returned.append(self.function(completion, row))
        return returned

    def of_batch(self, completions: list[str], rows: list["Row"], asked: list[Question]) -> list[Any]:
        if not asked:  # a rank may have no share
            return []
        batch = f"{self.spec}, given {len(asked)} completions from {asked[0].source} on,"
        with self.running(lambda problem: f"{batch} {problem}"):
            returned = self.function(list(completions), rows)
        if not isinstance(returned, list | tuple) or len(returned) != len(asked):
            raise UserError(f"{batch} returned {repr(returned)[:200]}: return a list with a dict for each")
        return list(returned)

    def checked(self, returned: Any, completion: str, question: Question, bare: bool) -> Terms:
        """Where the function gives no accuracy, that is what it would be without the function."""
        try:
            terms = read_terms(returned)
            if "accuracy" not in terms and not question.answer:
                problem = 'no "accuracy", and the row has no answer to take it from, or one that its file leaves open'
                raise ValueError(f"{problem} (a run without the reward says why); return one like {EXAMPLE}")
        except ValueError as error:
            raise UserError(self.blamed(f"returned {error}", completion, question)) from None
        if "accuracy" not in terms:
            reply = in_tags(completion) if bare else completion
            terms["accuracy"] = max(accuracy_reward(reply, answer) for answer in accepted(reply, question))
        return terms

    def blamed(self, problem: str, completion: str, question: Question) -> str:
        return f"{question.source}: {self.spec} {problem}. The completion was {completion[:500]!r}"

    @contextlib.contextmanager
    def running(self, message: Callable[[str], str]) -> Iterator[None]:
        """Around the user's code. It finds its neighbours first, and its error names its file's last line."""
        try:
            with found_first(self.file.parent, self.names, self.loaded), stopping.interruptible():
                yield
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.file)]
            place = f" (line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
            raise UserError(message(f"raised {type(error).__name__}: {error}{place}")) from error


@functools.cache
def load(reward: str | None, batch_reward: str | None) -> OwnReward | None:
    """From the two flags. A command begins with load.cache_clear()."""
    spec = reward or batch_reward
    return OwnReward(spec, takes_batches=not reward) if spec else None


def thought_for(spec: str | None, instruction: str | None) -> str | None:
    """For Processor.start_replies(): with a reward and an instruction of their own, users may want no <think>."""
    return "asked" if spec and instruction and "<think>" not in instruction else None


def neighbours_of(file: Path) -> set[str]:
    """The modules in its folder that may have to win over ours. In a checkout of cr3, they are ours."""
    names = {module.name for module in pkgutil.iter_modules([str(file.parent)])}
    return set() if file.parent.resolve() == SCRIPTS else names - sys.stdlib_module_names - {"cr3", "__main__"}


def files_from(folder: Path, modules: Mapping[str, types.ModuleType]) -> list[Path]:
    """Those of the modules that were found in this folder."""
    files = {name: getattr(module, "__file__", None) or "" for name, module in modules.items()}
    return sorted(Path(file) for name, file in files.items() if file.startswith(str(folder / name.partition(".")[0])))


@contextlib.contextmanager
def found_first(folder: Path, names: set[str], loaded: dict[str, types.ModuleType]) -> Iterator[None]:
    """Inside, modules of these names come from the folder. `loaded` keeps them from one time to the next."""

    def take_out() -> dict[str, types.ModuleType]:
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


class Row(dict[str, Any]):
    """A copy of a question's columns, which a reward may change. Its images are decoded only if they are read."""

    def __init__(self, question: Question, decode: Callable[[Any], Image.Image]) -> None:
        super().__init__(with_numbers(question.columns))
        self.images = lambda: [decode(image).copy() for image in question.images]

    def __missing__(self, name: str) -> Any:
        if name != IMAGES:
            raise KeyError(name)
        return self.setdefault(IMAGES, self.images())

    def __contains__(self, name: object) -> bool:
        return name == IMAGES or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        """For a pool of processes, it is a plain dict."""
        return dict, (dict(self),)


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
