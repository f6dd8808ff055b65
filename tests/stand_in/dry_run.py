"""The bytes, launches and waits of the real code at full size, as rank 0 of N, on a machine without that memory.

    PYTHONPATH=.:tools:tests python -m stand_in.dry_run Qwen2.5-VL-7B --ranks 8 --length 150 -- --batch-size 64

Floating-point tensors of the device have shapes but no data; integers are real. Tokens are drawn at random. Only
tensors are counted: not CUDA's context, NCCL's buffers, a kernel's workspace, a graph's pool or the allocator's slack.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from PIL import Image

import helpers
import mixer
import random_models
import rewards
import rollout
import stand_in
import tasks
import train
from cr3.fast.gpu import graphs
from cr3.fast.network import Network
from cr3.fast.policy import FastPolicy
from cr3.model.prompts import Processor
from cr3.training import learner, prepare, resources, settings
from stand_in import device
from stand_in.device import map_tensors, tensors_in

STOP = 2  # random_models' end of a turn


def dry_run(model, flags=(), ranks=1, length=0, phases=("validation", "step"), micro_batches=None, free=84e9):
    """A meter.Usage for "start" and for each phase, and the settings that train.py takes on a GPU with `free` bytes.

    It takes over the process, so call it once.

    `model` is a key of random_models.PAPER, or a family and a config. `flags` are train.py's. Completions stop after
    `length` tokens on average, or with 0 only at --max-new-tokens. `micro_batches` keeps only the longest so many.
    """
    gpu = stand_in.install(free)
    graphs.differs = lambda *_: False
    device.compute = Shapes(device.compute)
    join_absent_ranks(ranks)
    sample_at_random(length)
    skip_most_decode_steps()
    learner.load_policy = load_without_data
    rewards.score = helpers.random_reward
    pack = learner.pack
    learner.pack = lambda *arguments: pack(*arguments)[:micro_batches]

    with tempfile.TemporaryDirectory() as folder:
        write_config(model, folder)
        options = settings.parse(["--model", folder, "--steps", "10", *flags])
        rows = write_triplets(Path(folder), max(8, options.batch_size * options.group_size // 2))
        used = {}
        processor = Processor(folder, options.max_pixels)
        sizes = resources.measure(processor.config, options.lora_rank, options.lora_layers, options.freeze_vision)
        options = prepare.fit_in_memory(options, processor, sizes, gpu)
        with stand_in.measure() as used["start"]:
            trained = train.Learner(options, processor, gpu)
        if "validation" in phases:  # one batch of the longest kind of question
            questions = [question for question in tasks.all_questions(rows) if len(question.images) == 2]
            with stand_in.measure() as used["validation"]:
                train.validate(trained, options, questions[: len(rows)])
        if "step" in phases:
            mix = mixer.first_mix(options.mixing, tasks.task_sizes(rows))
            with stand_in.measure() as used["step"]:
                train.train_step(trained, options, 1, mix, tasks.Deck(rows, 0, options.mirror))
    return used, options


class Shapes:
    """In place of device.compute: floating-point results are meta tensors."""

    def __init__(self, compute):
        self.compute = compute
        self.known = {}  # results by their arguments' shapes, since meta kernels are slow

    def __call__(self, op, args, kwargs):
        name = op._opname
        if "device" in kwargs and (kwargs.get("dtype") or torch.float32).is_floating_point:
            return op(*args, **kwargs | {"device": torch.device("meta")})
        if not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return self.compute(op, args, kwargs)
        if name == "_local_scalar_dense":
            return 1.0
        if name == "copy_" and not args[0].is_meta:
            return args[0].zero_()
        if name.endswith("_") and name not in ("resize_", "set_"):
            return args[0] if op._schema.returns else None
        if name in ("split_with_sizes_copy", "_chunk_cat"):
            return kwargs["out"] if op._schema.returns else None
        if name == "masked_select":
            return args[0].new_empty(int(args[1].expand(args[0].shape).sum()))
        if op._schema.is_mutable:
            return self.on_meta(op, args, kwargs)
        key = repr((op, map_tensors(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs))))
        if key not in self.known:
            self.known[key] = self.on_meta(op, args, kwargs)
        return map_tensors(another, self.known[key])

    def on_meta(self, op, args, kwargs):
        args, kwargs = map_tensors(lambda tensor: tensor.to("meta") if tensor.ndim else tensor, (args, kwargs))
        return self.compute(op, args, kwargs)


def another(tensor):
    if tensor.is_floating_point():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_()


def join_absent_ranks(ranks):
    """Collectives return at once, and every rank seems to have passed what this one did."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_gather_object(received, value):
        received[:] = [value] * ranks

    dist.init_process_group("cpu:fake,gpu:fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.all_gather_object = all_gather_object


def sample_at_random(length):
    stock = rollout.draw
    generator = torch.Generator().manual_seed(0)

    def draw(*arguments):
        _, logp = stock(*arguments)  # for its memory
        tokens = torch.randint(100, 500, logp.shape, generator=generator)
        if length:
            tokens[torch.rand(logp.shape, generator=generator) < 1 / length] = STOP
        return tokens.to(logp.device, non_blocking=True), logp

    rollout.draw = draw


def skip_most_decode_steps():
    """Shapes stay the same for 16 tokens at least, so every 16th step finds the peak. The launches come out too few."""
    stock = Network.decoder
    steps = itertools.count()

    def decoder(self, embeddings, *rest, **more):
        decoding = torch.is_inference_mode_enabled() and embeddings.shape[1] <= 8
        if decoding and next(steps) % 16:
            return torch.empty_like(embeddings)
        return stock(self, embeddings, *rest, **more)

    Network.decoder = decoder


def load_without_data(processor, device, dtype, plain):
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(processor.config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()  # pages that are never touched
    return FastPolicy(model, processor, device, dtype)


def write_config(model, folder):
    if isinstance(model, str):
        family, *parts = random_models.PAPER[model]
        model = family, random_models.make_config(family, *parts)
    family, config = model
    config.save_pretrained(folder)
    random_models.make_processor(family, tile=448).save_pretrained(folder)


def write_triplets(folder, count):
    """With images of 512 px that all differ."""
    rows = []
    for n in range(count):
        files = [folder / f"{n}-{side}.png" for side in (0, 1)]
        for side, file in enumerate(files):
            Image.new("RGB", (512, 512), (n % 256, n // 256, side)).save(file)
        captions = ["a red square left of a blue circle", "a blue square left of a red circle"]
        rows.append(tasks.Triplet(str(n), files[0], captions[0], files[1], captions[1]))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=random_models.PAPER)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--free", type=float, default=84, help="GB on each GPU (default: 84, a card sold as 80 GB)")
    parser.add_argument("--length", type=int, default=150, help="a completion's mean tokens; 0: always the most")
    parser.add_argument("--phase", choices=("validation", "step"), action="append", help="default: both")
    parser.add_argument("--micro-batches", type=int, help="run only the longest N (default: all)")
    parser.add_argument("flags", nargs="*", help="train.py's, after --")
    args = parser.parse_intermixed_args()
    phases = args.phase or ("validation", "step")
    usages, _ = dry_run(args.model, args.flags, args.ranks, args.length, phases, args.micro_batches, args.free * 1e9)
    for phase, used in usages.items():
        held = f"peak {used.peak / 1e9:.1f} GB, then {used.live / 1e9:.1f} GB"
        print(f"{phase}: {held}; {used.launches.total()} launches, {used.waits.total()} waits")


if __name__ == "__main__":
    main()
