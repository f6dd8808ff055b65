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
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cr3 import own_reward
from cr3.data.records import read_object
from cr3.errors import UserError, reported
from cr3.evaluation import benchmarks, controls, flags, saved, scoring
from cr3.evaluation.benchmarks import kind
from cr3.evaluation.items import Item
from cr3.evaluation.saved import Reply, Results
from cr3.outputs import Folder
from cr3.stored import evaluations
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
    results: Results = {}
    for name, path in args.score:
        score_file(args, results, name, path)
    if args.model:
        ask_model(args, {name: read_benchmark(name, path, args) for name, path in args.benchmark})


def score_file(args: argparse.Namespace, results: Results, name: str, path: Path) -> None:
    items, texts = saved.read_predictions(kind(name), path, args.limit)
    with saved.lock(args.out):
        saved.claim_result(args.out, name, path, len(items), args.limit, asks=False)
        asked = {}
        if args.out and path.resolve() == (args.out / f"{name}.tsv").resolve():  # the folder's own predictions
            earlier = saved.read_results(args.out).get(name, {})
            kept = [*saved.ASKED, "limit"]
            if Folder(args.out, "evaluate").owns(f"{name}.tsv"):  # no reader changes a ranking, but an edited key may
                kept += [key for key in earlier if key.startswith("ranked")]
            asked = {key: value for key, value in earlier.items() if key in kept}
            saved.judge_again(args.out, name, args.bare_word)
        report(args, results, name, scoring.score(kind(name), items, texts, args.bare_word) | asked)


def read_benchmark(name: str, path: Path, args: argparse.Namespace) -> list[Item]:
    items = benchmarks.load(kind(name), path, args.limit, has_reward=bool(reward_for(name, args)))
    if args.blind:
        items = controls.blinded(name, items)
    if args.likelihood:
        items = controls.with_options(name, items)
    return items


def reward_for(name: str, args: argparse.Namespace) -> own_reward.OwnReward | None:
    return own_reward.load(args.reward, args.batch_reward) if kind(name) == "questions" else None


def has_own_size(name: str, args: argparse.Namespace) -> bool:
    """The general benchmarks have small print, so their images get the source model's size."""
    return kind(name) in benchmarks.GENERAL and not args.max_pixels


def ask_model(args: argparse.Namespace, loaded: dict[str, list[Item]]) -> None:
    """Ask each benchmark's questions, save the predictions, and report their scores."""
    from cr3 import fsdp, launch
    from cr3.fast.choice import load_for_inference
    from cr3.model.prompts import Processor

    processor = Processor(args.model, args.max_pixels)
    flags.fill_defaults(args, processor.thinks, processor.instruction, processor.max_new_tokens)  # as it was trained
    processor.start_replies(
        args.think, own_reward.thought_for(args.reward or args.batch_reward, args.instruction) or processor.thought
    )
    results: Results = {}
    with launch.ranks() as device, saved.lock(args.out if fsdp.rank() == 0 else None):
        dtype = launch.choose_dtype(device, "fp32" if args.fp32 else "bf16" if args.bf16 else "auto")
        fsdp.on_first_rank(lambda: saved.claim(args, loaded, processor.max_pixels, fsdp.world_size()))
        policy = load_for_inference(processor, device, dtype, args.cuda_graphs)

        for name, items in loaded.items():
            policy.processor = processor.resized(processor.source_pixels) if has_own_size(name, args) else processor
            asked = {"think": int(args.think), "max_pixels": policy.processor.max_pixels}
            asked |= {"max_new_tokens": args.max_new_tokens, "bf16": int(str(dtype) == "torch.bfloat16")}
            if args.instruction is not None:
                asked["instruction"] = args.instruction
            with launch.if_memory_runs_out("run this again with a lower --batch-size"):
                replies = replies_to(policy, args, name, [item.question for item in items], asked)
            if reward := reward_for(name, args):
                items = judged(reward, items, replies)
                asked["reward_function"] = args.reward or args.batch_reward
            if fsdp.rank() == 0:
                report(args, results, name, save_and_score(args, name, items, replies) | asked)


def replies_to(
    policy: "Policy", args: argparse.Namespace, name: str, questions: Sequence[Question], asked: dict[str, Any]
) -> list[Reply]:
    """On every rank. The ranks share the batches, save each reply as it comes, and skip those that are saved."""
    from cr3 import fsdp

    asked = asked | {"thought": policy.processor.thought, "likelihood": args.likelihood and tagged_reply("")}
    instruction = args.instruction if args.think else ""
    keys = fsdp.on_first_rank(lambda: saved.keys(questions, instruction, asked))
    known = fsdp.on_first_rank(lambda: saved.saved_replies(args.out))
    if read_object(args.out / "evaluation.json").get("old_replies") and not has_own_size(name, args):
        first_keys = evaluations.first_keys(dict(zip(keys, questions, strict=True)), instruction)
        known |= {key: known[first] for key, first in first_keys.items() if first in known}

    # Questions of about one size go together, to save padding. The batches are the same on any number of ranks.
    ordered = sorted(zip(keys, questions, strict=True), key=lambda pair: (len(pair[1].images), len(pair[1].text) // 32))
    batches = [dict(ordered[start : start + args.batch_size]) for start in range(0, len(ordered), args.batch_size)]
    unfinished = [batch for batch in batches if not batch.keys() <= known.keys()]
    mine = tqdm(unfinished[fsdp.rank() :: fsdp.world_size()], name, unit="batch", disable=fsdp.rank() > 0)

    new = {}
    ask = weighed_options if args.likelihood else greedy_replies
    for key, reply in ask(policy, args, mine):
        if key not in known:
            saved.save_reply(args.out, fsdp.rank(), key, reply)
            new[key] = reply
    for share in fsdp.gather(new):
        known |= share
    return [known[key] for key in keys]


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
                totals = policy.logp([prompt] * len(openings), openings).sum(1)
            yield key, Reply(json.dumps(dict(zip(question.choices, totals.tolist(), strict=True))))


def make_prompt(policy: "Policy", args: argparse.Namespace, question: Question, reply_tokens: int) -> "Prompt":
    prompt = policy.prompt(question, args.instruction if args.think else "")
    if len(prompt) + reply_tokens > policy.processor.context:
        raise UserError(f"{question.source}: {len(prompt)} tokens leave no room to reply: lower --max-pixels")
    return prompt


def judged(reward: own_reward.OwnReward, items: Sequence[Item], replies: Sequence[Reply]) -> list[Item]:
    """The items, with the terms of their replies. The reward is called as in a validation: on each rank's share."""
    from cr3 import fsdp

    texts = [[reply.text] for reply in fsdp.my_share(replies)]
    mine = reward(texts, [item.question for item in fsdp.my_share(items)], bare=True)
    scores = [terms for share in fsdp.gather(mine, "the reward") for [terms] in share]
    return [
        replace(item, options={}, rule="reward", golds=[reply.text, item.question.answer], terms=terms)
        for item, reply, terms in zip(items, replies, scores, strict=True)
    ]


def save_and_score(
    args: argparse.Namespace, name: str, items: Sequence[Item], replies: Sequence[Reply]
) -> dict[str, float]:
    texts = [reply.text for reply in replies]
    log_probs = []
    if args.likelihood:
        log_probs = list(map(json.loads, texts))
        texts = list(map(controls.likeliest, log_probs))
        more = controls.ranking(kind(name), items, log_probs)
    else:
        more = {"cut_off": 100 * sum(reply.cut_off for reply in replies) / len(replies)}
    with Folder(args.out, "evaluate").writing(f"{name}.tsv") as file:
        saved.write_predictions(file, items, texts, args.bare_word, log_probs)
    return scoring.score(kind(name), items, texts, args.bare_word) | more


def report(args: argparse.Namespace, results: Results, name: str, scores: dict[str, Any]) -> None:
    """Print a benchmark's scores, and add them to the results."""
    interval = f"{scores['score_low']:.2f} to {scores['score_high']:.2f}"
    print(f"\n{name}: {scores['score']:.2f} (95% interval {interval})")
    for metric, value in scores.items():
        if isinstance(value, int | str):
            print(f"  {metric:28}{value!a:>9}")
        elif not metric.startswith("score"):
            print(f"  {metric:28}{value:>9.2f}")
    protocol = {flag: int(getattr(args, flag)) for flag in saved.PROTOCOL if getattr(args, flag)}
    saved.add_result(args.out, results, name, scores | protocol)
    if "table3" in results and name in dict(scoring.TABLE_3):
        print(f"\nTable 3 average: {results['table3']['score']:.2f}")


if __name__ == "__main__":
    main()
