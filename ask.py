"""Ask a model about your own images and captions, and show its reasoning.

    python ask.py --model runs/demo/model --image photo.jpg --caption "a dog on a cat" --caption "a cat on a dog"

Two captions ask which fits the image (vg-tcr), two images which fits the caption (tg-vcr), and one of each whether
they match (citm). --prompt asks anything else.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import rewards
import tasks

TASK_FOR = {(2, 1): "tg-vcr", (1, 2): "vg-tcr", (1, 1): "citm"}  # by the numbers of images and captions


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="hub name or folder")
    parser.add_argument("--image", type=Path, action="append", default=[], help="an image file; may be repeated")
    parser.add_argument("--caption", action="append", default=[], help="a caption; may be repeated")
    parser.add_argument("--prompt", help="a question of your own, in place of captions")
    parser.add_argument("--max-new-tokens", type=int, default=1024, help="the longest reply (default: 1024)")
    args = parser.parse_args(argv)
    images, captions = args.image, args.caption
    if args.prompt and not captions:
        question = tasks.Question("", "", (*images, args.prompt), "")
    elif not args.prompt and (task := TASK_FOR.get((len(images), len(captions)))):
        question = tasks.make_question(tasks.Triplet("", images[0], captions[0], images[-1], captions[-1]), task, False)
    else:
        parser.error("give one image with one or two captions, two images with one caption, or images with --prompt")

    try:
        content = question.content(think=True)

        import torch  # here, so that --help and a wrong path need not wait for it
        import transformers

        import fsdp
        from policy import Processor, load_policy
        from rollout import rollout

        transformers.logging.disable_progress_bar()
        policy = load_policy(args.model, Processor(args.model))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    policy = fsdp.for_inference(policy, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    [[completion]] = rollout(policy, [policy.processor.prompt(content)], max(1, args.max_new_tokens))
    reply = policy.text(completion.tokens).strip()
    print("".join(part if isinstance(part, str) else f"[{part!s}]\n" for part in question.parts), reply, sep="\n\n")
    if answer := rewards.read_answer(reply):
        meanings = dict(zip(question.choices, captions if len(captions) == 2 else images, strict=False))
        print(f"\nAnswer: {answer}" + (f" ({meanings[answer]})" if len(meanings) == 2 and answer in meanings else ""))


if __name__ == "__main__":
    main()
