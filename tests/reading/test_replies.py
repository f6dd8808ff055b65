"""Reading replies: made-up ones with their right readings, and properties that hold for any reply."""

import random
import re
import string
from pathlib import Path

import pytest

import rewards
from cr3.evaluation.items import Item, judge
from cr3.reading.numerals import as_number
from cr3.reading.rules import read_option
from cr3.reading.values import YES_NO, accepted, in_tags, judge_open
from tasks import Question

ORDER = {"First": "", "Second": ""}
ANIMALS = {"A": "cat", "B": "dog", "C": "owl"}
LABELS = {"A": "50%", "B": "0.5", "C": "5 kg", "D": "*"}


def item(answer, options=None, rule="option", task="mmmu"):
    return Item(Question("1", task, ("",), answer), "1", {"accuracy": ""}, options or {}, rule, [answer])


def readings(name):
    """For each line of such a file: the reply, its label, and what the reader makes of it. None is unreadable."""
    options = {}
    for line in (Path(__file__).parents[1] / name).read_text(encoding="utf-8").splitlines():
        if line.startswith("@"):
            options = dict(zip(string.ascii_uppercase, filter(None, line[2:].split(" | ")), strict=False))
        elif line and not line.startswith("#"):
            label, reply = line.split("\t")
            reply = reply.replace("\\r\\n", "\r\n").replace("\\n", "\n")
            if options:
                yield reply, label.strip("-") or None, read_option(reply, options)
            else:
                key, verdict = label.rsplit(" ", 1)
                read, is_right = judge_open(reply, [key])
                is_another = verdict == "right" and read and as_number(key)
                yield reply, key if verdict == "right" else None, key if is_right else read if is_another else None


@pytest.mark.parametrize("name", ["replies.txt", "reading/hard_replies.txt"])
def test_most_labelled_replies_are_read_and_none_is_misread(name):
    cases = list(readings(name))
    assert [(reply, read) for reply, label, read in cases if read and read != label] == []
    answered = [read for _, label, read in cases if label]
    assert len(answered) > 100 and sum(map(bool, answered)) >= 0.85 * len(answered)


def test_every_letter_is_read_in_every_form_and_none_when_denied_or_hedged():
    options = {letter: f"thing {letter.lower() * 3}" for letter in string.ascii_uppercase}
    for letter, text in options.items():
        other = "C" if letter == "B" else "B"
        chosen = [f"{letter} {text}\nSee.", f"It is {text}.", rf"$\boxed{{{letter}}}$", f"So.\n\n{letter}"]
        chosen += [f"选{letter}。", f"Answer: {letter}"]
        refused = [f"The answer is not {letter}.", f"Answer: {letter} or {other}", f"It is not {text}."]
        refused += [f"不是{letter}", f"{other}. {text}"]
        assert [read_option(reply, options) for reply in chosen + refused] == [letter] * 6 + [None] * 5


def test_any_text_gets_a_label_or_none():
    rng = random.Random(0)
    pieces = r"A B I a ( ) [ ] { } \boxed \frac \text $ § ⟦ ⟧ . , : - / 0 1 1/0 ½ ² ٣ e9 10^ % one half".split()
    pieces += ["or", "not", "answer", "is", "选", "十", "万", " ", " ", "\n", "\0", "ß", "İ", "\ue001", "ſix"]
    for _ in range(400):
        reply, *texts = ("".join(rng.choices(pieces, k=rng.randrange(size))) for size in (25, 4, 4, 4))
        assert read_option(reply, dict(zip("ABI", texts, strict=True))) in ("A", "B", "I", None)
        assert judge(item(texts[0] or "1", rule="open"), reply)[1] in (True, False)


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
    assert read_option(reply, ORDER) == label


def test_benchmarks_with_a_rule_of_their_own_keep_it():
    reply = "Yes, there is no doubt."
    reads = [judge(item("Yes", YES_NO, task=task), reply)[0] for task in ("vsr", "mme", "hallusionbench")]
    assert reads == ["Yes", None, None]
    replies = ["Not 3, but 4.", "Twenty-one.", "1,000", "a hundred and two", "Many."]
    assert [judge(item("3", rule="number"), reply)[0] for reply in replies] == ["3", "21", "1000", "102", None]


def test_the_examples_of_the_manual_are_read():
    manual = (Path(__file__).parents[2] / "docs/evaluation.md").read_text(encoding="utf-8")
    options = {"A": "bus", "B": "right", "C": "tram", "D": "4 V", "E": "5 V", "F": "6 V"}
    rows = re.findall(r"(?m)^\| `(?:declared|last_line|called_right|opening|asserted)` \|.*\| (.*) \|$", manual)
    examples = [example.replace("**D**", "Hm.\n**D**") for row in rows for example in re.findall("`(.*?)`", row)]
    assert [read_option(example, options) for example in examples] == list("FDADDBBC")


@pytest.mark.parametrize(
    ("answers", "options", "right", "wrong"),
    [
        (["C"], ANIMALS, ["Answer: C", "c", "(C) owl", "It is an owl."], ["A", "C or A", "C. cat", "not C"]),
        (["owl", "C"], ANIMALS, ["Owl.", "The answer is C."], ["dog", "owl, dog"]),
        (["A", "B"], ANIMALS, ["A", "dog"], ["C"]),
        (["A"], LABELS, ["50%", "A"], ["0.5", "1/2", "0.50", "B"]),
        (["C"], LABELS, ["5 kg", "5kg", "5.0 kg"], ["5 g", "5.0 km"]),
        (["D"], LABELS, ["*"], ["$", ""]),
        (["A"], {"A": "B", "B": "A"}, ["A"], ["B"]),
        (["B"], {"A": "3", "B": "three"}, ["three"], ["3", "3.0"]),
        (
            ["4"],
            {},
            ["Answer: 4", "There are four cups.", "四"],
            ["twenty-fifth", "4th", "3.999", "一三", "4, 5"],
        ),
        (["8"], {}, ["八"], ["二零二四", "five three", "closer to 8 than it is to 1", "08"]),
        (["3 cm"], {}, ["3cm", "The answer is 3.0 cm."], ["3 m", "3"]),
        (["$5"], {}, ["5", "It is $5."], ["It is €5.", "5 cents", "5 euros"]),
        (["30°"], {}, ["30", "$30$", r"Answer: $30^\circ$"], ["30 rad", "30%"]),
        (
            ["3"],
            {},
            ["I see 3 dogs.", "8 - 5 = 3", "有3个"],
            ["log 3", "3!", "-(3)", "3 tens", "300%", "第三", "超过3"],
        ),
        (["20"], {}, ["20 months"], ["twenty-eleventh", "twenty twelfths"]),
        (['5"'], {}, ['5"'], ["5'"]),
        (["2**3"], {}, ["2^3"], ["23"]),
        (["A*"], {}, ["a*"], ["A"]),
        (["Yes"], {}, ["Yes, it rises."], ["Yes and no", "No, not yes"]),
        (["star"], {}, ["It is a star.", "Answer: star"], ["star circle", "star or circle", "It is not a star."]),
    ],
)
def test_an_own_question_gets_one_verdict_in_training_validation_and_evaluation(answers, options, right, wrong):
    question = Question(
        "1", "own", ("?",), answers[0], other_answers=tuple(answers[1:]), by_value=True, options=options
    )
    own = Item(question, "1", {"accuracy": ""}, options, "value", answers)
    for said in right + wrong:
        tagged = f"<think>Hm.</think><answer>{said}</answer>"
        paid = [
            max(rewards.accuracy_reward(completion, answer) for answer in accepted(completion, question))
            for completion in (tagged, in_tags(said))
        ]
        assert [*paid, judge(own, tagged)[1], judge(own, said)[1]] == [said in right] * 4, said
