"""Ask a model a benchmark's questions, greedily, and print the scores; or score saved predictions.

    python evaluate.py --model runs/demo/model --benchmark mmvp=data/MMVP
    torchrun --nproc-per-node 8 evaluate.py --model M --benchmark winoground=DIR --benchmark mme=MME.tsv
    python evaluate.py --score mme=predictions.tsv
    python evaluate.py --model M --benchmark sugarcrepe=DIR --blind          # a control: the wrong images

Replies are saved as they come: run the same command again to continue. docs/evaluation.md has the protocols.
"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cr3 import own_reward
from cr3.errors import UserError, reported
from cr3.evaluation import benchmarks, controls, flags, out_folder, predictions, scoreboard
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.out_folder import Reply
from cr3.evaluation.scoring import Item
from tasks import Question, tagged_reply

# Whatever needs torch is imported where it is used, so that --help, --score and a missing file need not wait for it.
if TYPE_CHECKING:
    from cr3.model.prompts import Prompt
    from policy import Policy

Batches = Iterable[dict[str, Question]]  # each question under its reply's key


@reported()
def main(argv: Sequence[str] | None = None) -> None:
    args = flags.parse(argv, __doc__)
    own_reward.load.cache_clear()
    scores: scoreboard.Results = {}
    for name, path in args.score:
        items, texts = predictions.read_predictions(kind(name), path, args.limit)
        with out_folder.lock(args.out):
            out_folder.claim_result(args.out, name, path, len(items), args.limit, asks=False)
            scoreboard.report(args, scores, name, items, texts)
    if args.model:
        ask_model(args, {name: read_benchmark(name, path, args) for name, path in args.benchmark})


def read_benchmark(name: str, path: Path, args: argparse.Namespace) -> list[Item]:
    items = benchmarks.load(kind(name), path, args.limit, has_reward=bool(reward_for(name, args)))
    if args.blind:
        items = controls.blinded(name, items)
    if args.likelihood:
        items = controls.with_options(name, items)
    return items


def reward_for(name: str, args: argparse.Namespace) -> own_reward.OwnReward | None:
    return own_reward.load(args.reward, args.batch_reward) if kind(name) == "questions" else None


def ask_model(args: argparse.Namespace, loaded: dict[str, list[Item]]) -> None:
    """Ask each benchmark's questions, save the predictions, and report their scores."""
    from cr3 import fsdp, launch
    from cr3.evaluation import replies
    from cr3.fast.choice import load_for_inference
    from cr3.model.prompts import Processor

    processor = Processor(args.model, args.max_pixels)
    flags.fill_defaults(args, processor.thinks, processor.instruction, processor.max_new_tokens)  # as it was trained
    processor.start_replies(
        args.think, own_reward.thought_for(args.reward or args.batch_reward, args.instruction) or processor.thought
    )
    scores: scoreboard.Results = {}
    with launch.ranks() as device, out_folder.lock(args.out if fsdp.rank() == 0 else None):
        dtype = launch.choose_dtype(device, "fp32" if args.fp32 else "bf16" if args.bf16 else "auto")
        fsdp.on_first_rank(lambda: out_folder.claim(args, loaded, processor.max_pixels, fsdp.world_size()))
        policy = load_for_inference(processor, device, dtype, args.cuda_graphs)
        ask = partial(weighed_options if args.likelihood else greedy_replies, policy, args)

        for name, items in loaded.items():
            is_general = kind(name) in benchmarks.GENERAL and not args.max_pixels  # those read small print
            policy.processor = processor.resized(processor.source_pixels) if is_general else processor
            asked = scoreboard.how_asked(args, policy.processor.max_pixels, str(dtype))
            with launch.if_memory_runs_out("run this again with a lower --batch-size"):
                found = replies.collect(
                    ask, items, args, asked | {"thought": processor.thought}, is_resized=is_general, title=name
                )
            if reward := reward_for(name, args):
                items = replies.judged(reward, items, found, args.think)
            if fsdp.rank() == 0:
                scoreboard.save_and_report(args, scores, name, items, found, asked)


def greedy_replies(policy: "Policy", args: argparse.Namespace, batches: Batches) -> Iterator[tuple[str, Reply]]:
    from cr3.greedy import greedy

    def with_prompts(batch: dict[str, Question]) -> list[tuple[str, "Prompt"]]:
        return [(key, make_prompt(policy, args, question, args.max_new_tokens)) for key, question in batch.items()]

    for key, completion in greedy(policy, map(with_prompts, batches), args.max_new_tokens):  # rollout(), with no seeds
        yield key, Reply(completion.text, cut_off=not completion.stopped)


def weighed_options(policy: "Policy", args: argparse.Namespace, batches: Batches) -> Iterator[tuple[str, Reply]]:
    """For each question, the log-prob that its reply opens with each option, as JSON: saved replies are text."""
    import torch

    for batch in batches:
        for key, question in batch.items():
            texts = [tagged_reply(option) if args.think else option for option in question.choices]
            openings = policy.processor.openings(texts)
            prompt = make_prompt(policy, args, question, max(map(len, openings)))
            with torch.inference_mode():
                totals = policy([prompt] * len(openings), openings).sum(1)
            yield key, Reply(json.dumps(dict(zip(question.choices, totals.tolist(), strict=True))))


def make_prompt(policy: "Policy", args: argparse.Namespace, question: Question, reply_tokens: int) -> "Prompt":
    prompt = policy.prompt(question, args.instruction if args.think else "")
    if len(prompt) + reply_tokens > policy.processor.context:
        raise UserError(f"{question.source}: {len(prompt)} tokens leave no room to reply: lower --max-pixels")
    return prompt


if __name__ == "__main__":
    main()
