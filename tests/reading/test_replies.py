"""Reading replies: made-up ones with their right readings, and properties that hold for any reply."""

import random
import string
from pathlib import Path

import pytest

from cr3.evaluation import scoring
from tasks import Question

ORDER = {"First": "", "Second": ""}


def item(answer, options=None, rule="option", task="mmmu", question=""):
    return scoring.Item(Question("1", task, (question,), answer), "1", {"accuracy": ""}, options or {}, rule, [answer])


def labelled_replies():
    options = {}
    for line in (Path(__file__).parents[1] / "replies.txt").read_text("utf-8").splitlines():
        if line.startswith("@"):
            options = dict(zip(string.ascii_uppercase, filter(None, line[2:].split(" | ")), strict=False))
        elif line and not line.startswith("#"):
            reading, reply = line.split("\t")
            yield options, reading, reply.replace("\\r\\n", "\r\n").replace("\\n", "\n")


def test_options_are_read_as_labelled():
    cases = [case for case in labelled_replies() if case[0]]
    misread = [(reply, want) for options, want, reply in cases if (scoring.read_option(reply, options) or "-") != want]
    assert len(cases) > 250 and misread == []


def test_open_answers_are_judged_as_labelled():
    cases = [(*reading.rsplit(" ", 1), reply) for options, reading, reply in labelled_replies() if not options]
    misjudged = [
        (gold, reply)
        for gold, want, reply in cases
        if scoring.judge(item(gold, rule="open"), reply)[1] != (want == "right")
    ]
    assert len(cases) > 100 and misjudged == []


def test_the_question_tells_the_result_from_its_explanation():
    reply = "The perimeter is 24 m. Each side is 6 m."
    for question, number in (("What is the perimeter of the yard?", "24"), ("Find the side.", "6")):
        assert scoring.judge(item("24", rule="open", question=question), reply)[0] == number


def test_every_letter_is_read_in_every_form_and_none_when_denied_or_hedged():
    options = {letter: f"thing {letter.lower() * 3}" for letter in string.ascii_uppercase}
    for letter, text in options.items():
        other = "C" if letter == "B" else "B"
        chosen = [
            f"{letter} {text}\nSee.",
            f"It is {text}.",
            rf"$\boxed{{{letter}}}$",
            f"So.\n\n{letter}",
            f"选{letter}。",
        ]
        refused = [
            f"The answer is not {letter}.",
            f"Answer: {letter} or {other}",
            f"It is not {text}.",
            f"不是{letter}",
        ]
        assert [scoring.read_option(reply, options) for reply in chosen + refused] == [letter] * 5 + [None] * 4


def test_any_text_gets_a_label_or_none():
    rng = random.Random(0)
    pieces = r"A B I a ( ) [ ] { } \boxed \frac \text $ § 【 】 . , : - / 0 1 1/0 ½ ² ٣ e9 10^ %".split()
    pieces += ["or", "not", "answer", "is", "选", "十", "万", " ", " ", "\n", "\0", "ß", "İ"]
    for _ in range(400):
        reply, *texts = ("".join(rng.choices(pieces, k=rng.randrange(size))) for size in (25, 4, 4, 4))
        assert scoring.read_option(reply, dict(zip("ABI", texts, strict=True))) in ("A", "B", "I", None)
        assert scoring.judge(item(texts[0] or "1", rule="open"), reply)[1] in (True, False)


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Not the first image.", None),
        ("The second image, because the first shows a cat.", "Second"),
        ("At first I doubted it, but image 2 is the best match.", "Second"),
        ("第一张图片。", "First"),
    ],
)
def test_labels_that_are_words(reply, label):
    assert scoring.read_option(reply, ORDER) == label


def test_benchmarks_with_a_rule_of_their_own_keep_it():
    reply = "Yes, there is no doubt."
    reads = [
        scoring.judge(item("Yes", scoring.YES_NO, task=task), reply)[0] for task in ("vsr", "mme", "hallusionbench")
    ]
    assert reads == ["Yes", None, None]
    replies = ["Not 3, but 4.", "Twenty-one.", "1,000", "a hundred and two", "Many."]
    assert [scoring.judge(item("3", rule="number"), reply)[0] for reply in replies] == ["3", "21", "1000", "102", None]
