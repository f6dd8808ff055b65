"""The three tasks: how a triplet becomes questions (section 3.3 and Table 2).

tg-vcr   text-guided visual compositional reasoning: which image fits the caption?
vg-tcr   visual-guided textual compositional reasoning: which caption fits the image?
citm     compositional image-text matching: does the caption fit the image?
"""

import functools
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

ImageFile = Path | bytes  # its path, or its contents

# To add a task, name it here and give it a branch in make_question().
TASKS = ("tg-vcr", "vg-tcr", "citm")
THINK = (  # the format prompt of section 3.1
    "\nFirst output the thinking process in <think> </think> tags"
    " and then output the final answer in <answer> </answer> tags."
)


@dataclass(frozen=True)
class Triplet:
    """Two matched image-caption pairs (Figure 2). Each is the other's hard negative."""

    id: str
    image: ImageFile
    caption: str
    neg_image: ImageFile
    neg_caption: str
    source: str = ""  # file and line, for messages
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as in the file, for --reward

    @property
    def images(self) -> list[ImageFile]:
        return [self.image, self.neg_image]

    def flipped(self) -> "Triplet":
        """The same two pairs, with the other one as the positive."""
        return replace(
            self, image=self.neg_image, caption=self.neg_caption, neg_image=self.image, neg_caption=self.caption
        )


class System(str):
    """A text for the chat's system turn, and not the user's."""


class ModelTurn(str):
    """What the model replied earlier in a chat. It ends a turn of the user's."""


@dataclass(frozen=True)
class Question:
    id: str
    task: str
    parts: tuple[str | ImageFile, ...]  # text and images, in reading order
    answer: str
    choices: tuple[str, ...] = ()  # the answers it could have had
    source: str = ""
    other_answers: tuple[str, ...] = ()  # that are right as well
    system: str = ""
    reply: str = ""  # written out in the file, with its reasoning: what --method sft teaches
    by_value: bool = False  # a user's own answer is right in any spelling, such as 3.0 for 3
    options: Mapping[str, str] = field(default_factory=dict, hash=False)  # a user's own: the text of each label
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer, *self.other_answers)

    @property
    def images(self) -> list[ImageFile]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def text(self) -> str:
        texts = [part for part in self.parts if isinstance(part, str)]
        return "".join(f"\n{text}\n" if isinstance(text, ModelTurn) else text for text in texts)

    def content(self, instruction: str | None = None) -> list[str | ImageFile]:
        """What the model is shown. The instruction has a line of its own: None is THINK, and "" is none."""
        content = list(self.parts)
        ending = THINK if instruction is None else instruction and f"\n{instruction}"
        if isinstance(content[-1], str):
            content[-1] += ending
        elif ending:
            content.append(ending)
        return [System(self.system), *content] if self.system else content


Row = Triplet | Question  # an entry of a data file


def make_question(triplet: Triplet, task: str, swap: bool) -> Question:
    """Table 2, asked about the triplet's positive pair. The first choice is right, or with `swap` the second."""
    first = triplet.flipped() if swap else triplet  # the pair whose image or caption is offered first
    parts: tuple[str | ImageFile, ...]
    if task == "tg-vcr":
        text = (
            "\nWhich image best matches the caption below?\n"
            f"Caption: {triplet.caption}\n"
            "Output the final answer with First or Second."
        )
        parts = ("First image: ", first.image, "\nSecond image: ", first.neg_image, text)
        choices = ("First", "Second")
    elif task == "vg-tcr":
        text = (
            "Which caption best describes the given image?\n"
            f"A. {first.caption}\n"
            f"B. {first.neg_caption}\n"
            "Output the final answer with the option's letter A or B."
        )
        parts = (triplet.image, text)
        choices = ("A", "B")
    elif task == "citm":
        text = (
            "Does the below caption precisely describe the given image?\n"
            f"Caption: {first.caption}\n"
            "Output the final answer with Yes or No."
        )
        parts = (triplet.image, text)
        choices = ("Yes", "No")
    else:
        raise ValueError(f"there is no task {task!r} for triplets")
    answer = choices[1] if swap else choices[0]
    question = Question(triplet.id, task, parts, answer, choices, triplet.source)
    return replace(question, columns={**triplet.columns, "task": task, "prompt": question.text, "answer": answer})


def tagged_reply(answer: str) -> str:
    """A well-formed reply, with a thought that says nothing. The warm-up teaches these."""
    return f"<think>Let me look.</think><answer>{answer}</answer>"


def training_questions(triplet: Triplet, task: str, number: int, rng: random.Random, mirror: bool) -> list[Question]:
    """The task's `number`-th training question, made from this triplet. With `mirror`, all four ways to ask it."""
    if rng.random() < 0.5:  # the paper's negative images are generated, so "pick the real photo" would always win
        triplet = triplet.flipped()
    if task == "citm":  # noqa: SIM108
        swap = number % 2 == 0  # matches and mismatches, 1:1
    else:
        swap = rng.random() < 0.5  # the options in a random order
    if not mirror:
        return [make_question(triplet, task, swap)]
    # Not in the paper. No answer, image, caption or order is right more often than another: only a match predicts.
    return [
        make_question(triplet, task, swap),
        make_question(triplet, task, not swap),
        make_question(triplet.flipped(), task, swap),
        make_question(triplet.flipped(), task, not swap),
    ]


def all_questions(rows: Sequence[Row], mirror: bool = False) -> list[Question]:
    """Every row in every task, as validation asks them: each answer is right equally often."""
    questions = []
    for index, row in enumerate(rows):
        if isinstance(row, Question):
            questions.append(row)
            continue
        triplet = row.flipped() if index % 4 >= 2 else row
        swaps = [False, True] if mirror else [index % 2 == 1]
        for task in TASKS:
            questions += [make_question(triplet, task, swap) for swap in swaps]
    return questions


def task_sizes(rows: Sequence[Row]) -> dict[str, int]:
    """The number of rows for each task. A file of questions names its own tasks, and a triplet serves all of TASKS."""
    named = Counter(sorted(row.task for row in rows if isinstance(row, Question)))
    return dict(named) or dict.fromkeys(TASKS, len(rows))


class Deck:
    """Deals training questions. `dealt`, the count for each task, is all that a resumed run has to restore."""

    def __init__(self, rows: Sequence[Row], seed: int, mirror: bool = False) -> None:
        self.seed = seed
        self.mirror = mirror
        self.dealt = Counter[str]()
        self.piles: dict[str | None, list[Row]] = {}  # a pile for each task, or one that all triplet tasks share
        for row in rows:
            self.piles.setdefault(task_of(row), []).append(row)

    def deal(self, task: str) -> list[Question]:
        """The task's next question or, with mirror, all four of its triplet. Each pass has its own order."""
        if task in self.piles:
            pile = self.piles[task]
            position = self.dealt[task]
        else:
            pile = self.piles[None]
            position = self.dealt.total()
        epoch, index = divmod(position, len(pile))
        order = shuffled(len(pile), f"{self.seed}/{epoch}")
        row = pile[order[index]]
        self.dealt[task] += 1
        if isinstance(row, Question):
            return [row]
        rng = random.Random(f"{self.seed}/row/{position}")
        return training_questions(row, task, self.dealt[task], rng, self.mirror)


def task_of(row: Row) -> str | None:
    """None for a triplet, which serves every task."""
    return row.task if isinstance(row, Question) else None


@functools.lru_cache(maxsize=256)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
