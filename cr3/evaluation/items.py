"""One question of a benchmark, and how its reply is judged. The reader itself is in cr3/reading/."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from cr3.errors import UserError
from cr3.reading.numerals import NUMBER, number_of
from cr3.reading.rules import read_option
from cr3.reading.text import final_text, only, plain
from cr3.reading.values import in_tags, judge_open, judge_own
from rewards import accuracy_reward
from tasks import Question

RULES = ("option", "number", "exact", "value", "open", "text", "formula", "reward")
OFFICIAL_YES_NO = ("mme", "hallusionbench")  # their own rule: one of the two words, anywhere, without the other
TAKEN = (  # in results.json
    "accuracy questions unreadable cut_off limit bare_word blind likelihood"
    " think instruction max_pixels max_new_tokens bf16 reward_function reader"
).split()


@dataclass(frozen=True)
class Item:
    question: Question
    unit: str  # the independent example that it is part of: what --limit keeps whole and intervals resample
    groups: dict[str, str]  # metric -> the group that it must be right with
    options: dict[str, str]  # label -> text
    rule: str = "option"  # one of RULES
    golds: Sequence[str] = ()  # any one of these is right. For a reward, the reply and the answer that it judged
    terms: dict[str, float] = field(default_factory=dict)  # what a reward gave that reply


def judge(item: Item, reply: str, bare_word: bool = False) -> tuple[str | None, float]:
    """What the reply says (None if that cannot be read), and whether it is right: by a reward, perhaps in part."""
    text = final_text(reply)
    match item.rule:
        case "option" if bare_word:
            read = only(label for label in item.options if label.lower() == text.lower())
        case "option" if item.question.task in OFFICIAL_YES_NO:
            read = only(label for label in item.options if re.search(rf"(?ia)(?<![^\W_]){label}(?![^\W_])", text))
        case "option":
            read = read_option(reply, item.options)
        case "number":  # TallyQA's: the first number
            read = next((str(number) for number in map(number_of, NUMBER.finditer(plain(text))) if number), None)
        case "open":
            return judge_open(text, item.golds)
        case "value":  # a user's own question, as in training
            return judge_own(final_text(in_tags(reply)), item.golds, item.options)
        case "exact":  # Eq. 3
            return text or None, any(accuracy_reward(in_tags(reply), gold) for gold in item.golds)
        case "reward":
            if reply.split() != item.golds[0].split():
                problem = f"prediction {item.question.id} is not the one that its reward judged"
                raise UserError(f"{problem}: ask with --model again")
            return text or None, item.terms["accuracy"]
        case _:  # OCRBench's: the reply holds a key
            return text or None, any(squeezed(gold, item.rule) in squeezed(text, item.rule) for gold in item.golds)
    return read, read == item.question.answer


def squeezed(text: str, rule: str) -> str:
    """A formula ignores spaces, and other text ignores case."""
    text = text.strip().replace("\n", " ")
    return text.replace(" ", "") if rule == "formula" else text.lower()


def is_taken(name: str) -> bool:
    """In results.json, by a figure of ours."""
    return name in TAKEN or name.startswith(("score", "chose_", "ranked"))
