"""Ask a model a benchmark's questions, greedily, and print the scores; or score saved predictions.

    python evaluate.py --model runs/demo/model --think --benchmark mmvp=data/MMVP
    torchrun --nproc-per-node 8 evaluate.py --model M --benchmark winoground=DIR --benchmark mme=MME.tsv
    python evaluate.py --score mme=predictions.tsv

Replies are saved as they come: run the same command again to continue. docs/evaluation.md has the protocols.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from tqdm import tqdm

import benchmarks
import scoring
import tasks
from scoring import Item

Results = dict[str, dict[str, float]]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def named_path(text: str) -> tuple[str, Path]:
        name, _, path = text.partition("=")
        if kind(name.lower()) not in benchmarks.LOADERS or not path or "/" in name:
            raise argparse.ArgumentTypeError(f"give NAME=PATH, with a name from {', '.join(benchmarks.LOADERS)}")
        return name.lower(), Path(path).expanduser()

    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    many: dict[str, Any] = {"type": named_path, "action": "append", "default": [], "metavar": "NAME=PATH"}
    add("--model", help="hub name or folder")
    add("--benchmark", **many, help=f"one of {', '.join(benchmarks.LOADERS)}; NAME-LABEL keeps two of a kind apart")
    add("--score", **many, help="score a predictions file, ours or VLMEvalKit's, with no model")
    add("--out", type=Path, help="folder for predictions and results.json (default: under runs/eval; none for --score)")
    add("--think", action="store_true", help="ask for <think> and <answer> tags, as GRPO training does (default: off)")
    add("--bare-word", action="store_true", help="accept only the bare option, as the authors do (default: off)")
    add(
        "--limit", type=positive, metavar="N", help="the first N questions, and the rest of their groups (default: all)"
    )
    add("--batch-size", type=positive, metavar="N", default=32, help="questions at a time on a rank (default: 32)")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest reply (default: 1024 with --think, else 128)")
    add("--max-pixels", type=positive, metavar="N", help="of an image (default: as trained, else 262144)")
    add("--fp32", action="store_true", help="not bf16 on a GPU, which can round a LoRA run away (default: off)")
    args = parser.parse_args(argv)
    if bool(args.score) == bool(args.model or args.benchmark) or bool(args.model) != bool(args.benchmark):
        parser.error("give --model with --benchmark, or else --score")
    if len(dict(args.benchmark + args.score)) < len(args.benchmark + args.score):
        parser.error("a name is given twice: label them, as in triplets-raw=A and triplets-filtered=B")
    args.max_new_tokens = args.max_new_tokens or (1024 if args.think else 128)
    if args.model and not args.out:
        args.out = Path("runs/eval") / ("-".join(Path(args.model).resolve().parts[-2:]) + "-think" * args.think)
    return args


def kind(name: str) -> str:
    return name.split("-")[0]


def claim_folder(args: argparse.Namespace, max_pixels: int) -> None:
    """Saved replies are reused, so they must come from the same weights and settings."""
    weights = sorted(Path(args.model).glob("*.safetensors"))
    now = {"format_version": 1, "think": args.think, "max_new_tokens": args.max_new_tokens, "max_pixels": max_pixels}
    now["fp32"] = args.fp32 or None
    now["model"] = [sample_digest(file) for file in weights] or args.model
    file = args.out / "evaluation.json"
    was = json.loads(file.read_text()) if file.exists() else now
    if changed := [key.replace("_", "-") for key in now if was.get(key) != now[key]]:
        raise ValueError(f"{args.out} holds replies made with another {', '.join(changed)}: choose another --out")
    (args.out / "replies").mkdir(parents=True, exist_ok=True)
    write_json(file, now)


def sample_digest(file: Path) -> str:
    """A hash of 256 pieces spread over a file: enough to tell two trainings apart, and quick for 30 GB."""
    digest, size = hashlib.sha256(), file.stat().st_size
    with open(file, "rb") as weights:
        for piece in range(256):
            weights.seek(size * piece // 256)
            digest.update(weights.read(4096))
    return digest.hexdigest()[:16]


def write_json(file: Path, value: object) -> None:
    file.with_suffix(".partial").write_text(json.dumps(value, indent=2) + "\n")
    file.with_suffix(".partial").replace(file)


def key(item: Item) -> str:
    """Names a question by what it shows, so that a reply is never reused for other data."""
    digest = hashlib.sha256()
    for part in (item.question.id, *item.question.parts):
        digest.update(part.read_bytes() if isinstance(part, Path) else part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:24]


def saved_replies(folder: Path) -> dict[str, str]:
    records = (record for file in sorted(folder.glob("*.jsonl")) for _, record in tasks.read_records(file))
    return {record["key"]: record["reply"] for record in records if isinstance(record, dict)}  # not a torn line


def ask_model(args: argparse.Namespace, results: Results) -> None:
    loaded = {name: benchmarks.load(kind(name), path, args.limit) for name, path in args.benchmark}

    import transformers  # here, so that --help, --score and a missing file need not wait for it

    import fsdp
    from policy import Processor, load_policy
    from rollout import rollout

    transformers.logging.disable_progress_bar()
    with fsdp.ranks() as device:
        processor = Processor(args.model, args.max_pixels)
        fsdp.on_first_rank(lambda: claim_folder(args, processor.max_pixels))
        policy = fsdp.for_inference(load_policy(args.model, processor, freeze_vision=True), device, args.fp32)

        def prompt(question: tasks.Question) -> Any:
            try:
                encoded = processor.prompt(question.content(args.think))
            except (OSError, ValueError) as error:
                raise ValueError(f"{question.source}: an image cannot be used ({error}). Mend it and rerun") from error
            if len(encoded) + args.max_new_tokens > processor.context:
                raise ValueError(f"{question.source}: {len(encoded)} tokens leave no room to reply: lower --max-pixels")
            return encoded

        for name, items in loaded.items():
            keys, known = [key(item) for item in items], fsdp.on_first_rank(lambda: saved_replies(args.out / "replies"))
            # Batches are made first and then shared out, so they are the same on any number of ranks.
            order = sorted(
                range(len(items)), key=lambda i: (len(items[i].question.images), len(items[i].question.text) // 32)
            )
            batches = [order[start : start + args.batch_size] for start in range(0, len(order), args.batch_size)]
            batches = [batch for batch in batches if any(keys[i] not in known for i in batch)]
            mine: dict[str, str] = {}
            for batch in tqdm(batches[fsdp.rank() :: fsdp.world_size()], name, unit="batch", disable=fsdp.rank() > 0):
                groups = rollout(policy, [prompt(items[i].question) for i in batch], args.max_new_tokens)
                new = {
                    keys[i]: policy.text(c.tokens) for i, [c] in zip(batch, groups, strict=True) if keys[i] not in known
                }
                with open(args.out / "replies" / f"rank-{fsdp.rank()}.jsonl", "a") as file:
                    file.writelines("\n" + json.dumps({"key": k, "reply": reply}) for k, reply in new.items())
                mine |= new
            for part in fsdp.gather(mine):
                known |= part
            if fsdp.rank() == 0:
                benchmarks.write_predictions(args.out / f"{name}.tsv", items, [known[k] for k in keys])
                report(args, results, name, items, [known[k] for k in keys])


def report(
    args: argparse.Namespace, results: Results, name: str, items: Sequence[Item], replies: Sequence[str]
) -> None:
    """Print a benchmark's scores, and add them to the results and their file."""
    scores = scoring.score(kind(name), items, replies, args.bare_word)
    print(f"\n{name}: {scores['score']:.2f} (95% interval {scores['score_low']:.2f} to {scores['score_high']:.2f})")
    for metric, value in scores.items():
        if not metric.startswith("score"):
            print(f"  {metric:28}{value:>9{'d' if metric == 'questions' else '.2f'}}")
    if args.out and (args.out / "results.json").exists():  # read now: another evaluation may have added to it
        results |= json.loads((args.out / "results.json").read_text())
    results[name] = scores | {flag: int(vars(args)[flag]) for flag in ("limit", "bare_word") if vars(args)[flag]}
    results.pop("table3", None)
    three = [results.get(benchmark, {}) for benchmark, _ in scoring.TABLE_3]
    if all(three) and len({(entry.get("limit"), entry.get("bare_word")) for entry in three}) == 1:
        results["table3"] = {"score": mean(results[benchmark][metric] for benchmark, metric in scoring.TABLE_3)}
        if name in dict(scoring.TABLE_3):
            print(f"\nTable 3 average: {results['table3']['score']:.2f}")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        write_json(args.out / "results.json", results)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        results: Results = {}
        for name, path in args.score:
            report(args, results, name, *benchmarks.read_predictions(kind(name), path))
        if args.model:
            ask_model(args, results)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command to continue")


if __name__ == "__main__":
    main()
