"""How validation judges replies, which stand in here for a model's."""

from types import SimpleNamespace

import pytest

import train
from cr3.data.dataset import read_data
from cr3.stored.runs import overall_accuracy
from cr3.training.settings import Settings
from helpers import write_lines

PETS = {"question": "Which?", "choices": ["cat", "dog", "owl"]}
REPLIES = [  # a row, and a reply to it. All are right but the last
    (PETS | {"answer": "C"}, "Answer: C"),
    (PETS | {"answer": "owl"}, "<think>Hm.</think><answer>Answer: C</answer>"),
    ({"question": "How many?", "answer": 3}, "three"),
    (PETS | {"answer": "A", "task": "stray"}, "Answer: C"),
]


@pytest.mark.parametrize("has_reward", [False, True])
def test_a_reward_without_an_accuracy_changes_no_verdict_and_sees_the_reply_as_written(tmp_path, has_reward):
    (tmp_path / "mine.py").write_text("def length(completion, row):\n    return {'reward': len(completion)}")
    questions, _ = read_data(write_lines(tmp_path / "val.jsonl", [row for row, _ in REPLIES]))
    texts = [text for _, text in REPLIES]
    learner = SimpleNamespace(greedy_replies=lambda *_: (questions, texts))
    settings = Settings("model", reward=f"{tmp_path / 'mine.py'}:length" if has_reward else None)
    line = train.validate(learner, settings, questions)
    assert line["val"] == {"default": 1, "stray": 0} and overall_accuracy(line) == 0.75
    assert line["val_reward"] == (len("".join(texts)) / 4 if has_reward else (3 + 1) / 4)
