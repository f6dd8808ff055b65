"""Ask a model about your own images and captions, and show its reasoning.

    python ask.py --model runs/demo/model --image photo.jpg --caption "a dog on a cat" --caption "a cat on a dog"

Two captions ask which fits the image (vg-tcr), two images which fits the caption (tg-vcr), and one of each whether
they match (citm). --prompt asks anything else. The question and the reply must fit the model's context together.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rewards
from cr3.data.images import load_image
from cr3.errors import UserError, reported
from cr3.outputs import user_path
from tasks import Question, Triplet, make_question

TASK_FOR = {(2, 1): "tg-vcr", (1, 2): "vg-tcr", (1, 1): "citm"}  # by the numbers of images and captions
MAX_CHARACTERS = 1_000_000  # a longer question is refused without being encoded


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    question = question_for(args.image, args.caption, args.prompt)
    if question is None:
        parser.error("give one image with one or two captions, two images with one caption, or images with --prompt")
    check_text(question.text)
    for image in question.images:  # refuses a bad one before the model loads
        load_image(image)
    reply = greedy_reply(args.model, question, args.max_new_tokens)

    print_question(question)
    print(f"\n{reply}")
    answer = rewards.read_answer(reply)
    if answer:
        offered = args.caption if len(args.caption) == 2 else args.image
        print_answer(answer, question.choices, offered)


def question_for(images: Sequence[Path], captions: Sequence[str], prompt: str | None) -> Question | None:
    """None if these make no question."""
    if prompt and captions:
        return None
    if prompt:
        return Question(id="", task="", parts=(*images, prompt), answer="")
    task = TASK_FOR.get((len(images), len(captions)))
    if task is None:
        return None
    triplet = Triplet("", images[0], captions[0], images[-1], captions[-1])
    return make_question(triplet, task, swap=False)


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the question is too long: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"character {error.start + 1} of the question is not UTF-8: type it again") from error


def greedy_reply(model: str, question: Question, max_new_tokens: int | None) -> str:
    from cr3 import launch  # here, so that --help and a wrong path need not wait for torch
    from cr3.fast.choice import load_for_inference
    from cr3.model.prompts import Processor
    from rollout import rollout

    device = launch.choose_device()
    processor = Processor(model)
    if processor.thinks is None:  # not trained by cr3
        processor.start_replies(think=True)
    prompt = processor.prompt(question.content("" if processor.thinks is False else processor.instruction))
    room = processor.context - len(prompt)
    if room < 1:  # before the model is loaded
        raise UserError(
            f"the question is too long: {len(prompt)} tokens, and the model's context holds {processor.context} with "
            "the reply. Shorten the prompt, or give fewer images"
        )
    with contextlib.redirect_stdout(sys.stderr):
        policy = load_for_inference(processor, device, launch.choose_dtype(device))
    limit = max_new_tokens or processor.max_new_tokens or 1024
    [[completion]] = rollout(policy, [prompt], max(1, min(limit, room)))
    return completion.text.strip()


def print_question(question: Question) -> None:
    """With each image's path in its place."""
    shown = ""
    for part in question.parts:
        shown += part if isinstance(part, str) else f"[{part!s}]\n"
    print(shown)


def print_answer(answer: str, choices: Sequence[str], offered: Sequence[str | Path]) -> None:
    """With the caption or image that it stands for, if it chooses between two."""
    meanings = dict(zip(choices, offered, strict=False))
    if len(meanings) == 2 and answer in meanings:
        print(f"\nAnswer: {answer} ({meanings[answer]})")
    else:
        print(f"\nAnswer: {answer}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=os.path.expanduser, required=True, help="hub name, folder, or RUN/checkpoints/step-N")
    add("--image", type=user_path, action="append", default=[], help="an image file; may be repeated")
    add("--caption", action="append", default=[], help="a caption; may be repeated")
    add("--prompt", help="a question of your own, in place of captions")
    add("--max-new-tokens", type=int, help="the longest reply (default: as trained, else 1024)")
    return parser


if __name__ == "__main__":
    main()
