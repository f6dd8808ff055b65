"""train.py as a command, on one rank."""

import json
import re
import shutil
import sys
from dataclasses import fields

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

import mixer
import tasks
import train
from cr3 import outputs
from cr3.data.dataset import read_data
from cr3.model.prompts import Processor
from cr3.training.batches import Batch, Sample
from cr3.training.learner import Learner
from cr3.training.settings import Settings, dashed, parse
from helpers import (
    ROOT,
    assert_same_run,
    command,
    flags,
    history,
    lines,
    teach,
    train_with_random_reward,
    weights,
    write_lines,
)
from oracle import DEVICE, noise, stock_logp, stock_model
from random_models import FAMILIES
from rollout import rollout


@pytest.fixture
def run(tiny, scene_file, tmp_path):
    def run(more="", name="run", data=scene_file, model=None):
        train_with_random_reward(flags(model or tiny("qwen"), data, tmp_path / name, "--dtype fp32 " + more))
        return tmp_path / name

    return run


def test_the_defaults_are_the_papers():
    settings = parse(["--model", "Qwen/Qwen2.5-VL-3B-Instruct"])
    paper = {
        "batch_size": 16,
        "group_size": 8,
        "max_new_tokens": 1024,
        "lr": 1e-6,
        "clip": 0.2,
        "beta": 0,
        "format_weight": 1,
    }
    assert (
        vars(settings).items()
        >= (paper | {"eval_every": 200, "val_size": 1000, "mixing": "dynamic", "mirror": False}).items()
    )


def test_adapters_have_a_rate_of_their_own_which_a_resumed_run_keeps(tiny, scene_file, tmp_path):
    def rate(more, out):
        given = f"--model {tiny('qwen')} --data {scene_file} --out {tmp_path / out} --batch-size 1 --val-size 0"
        train.main(f"{given} --method sft --max-pixels 3136 --resume --steps 1 {more}".split())
        return json.loads((tmp_path / out / "config.json").read_text())["lr"]

    assert parse("--model m --lora-rank 2".split()).lr == 1e-5
    assert rate("--lora-rank 2", "default") == history(tmp_path / "default")[0]["lr"] == 1e-5
    assert rate("--lora-rank 2 --lr 1e-6", "given") == rate("--lora-rank 2 --steps 2", "given") == 1e-6
    with pytest.raises(SystemExit, match="--lr was 1e-06 and is now 1e-05"):
        rate("--lora-rank 2 --steps 2 --lr 1e-5", "given")


def test_only_a_model_is_needed(tiny, scene_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scene_file.parent, "data")
    train.main(["--model", tiny("smolvlm"), *"--steps 1 --max-new-tokens 2 --max-pixels 16384".split()])
    out = capsys.readouterr().out
    assert "which is not the paper's data: no filter.json" in out
    assert "data/triplets.jsonl: " in out and "held out (too few rows" in out
    assert out.count("Raise --max-new-tokens") == out.count("--format-warmup") == 1
    [folder] = (tmp_path / "runs").iterdir()
    assert history(folder)[1].items() >= {"cut_off": 1.0, "tied_groups": 1.0, "grad_norm": 0.0}.items()


def test_the_run_folder_and_the_re_mix(run):
    folder = run("--steps 5 --format-warmup 2 --mirror --tensorboard --save-every 1")
    steps, checks = ([line for line in history(folder) if key in line] for key in ("phase", "val"))
    assert [(s["step"], s["phase"]) for s in steps] == [(n, "warmup" if n <= 2 else "grpo") for n in range(1, 8)]
    assert [s["lr"] for s in steps[2:]] == approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4])
    assert all(s["logprob_gap"] < 1e-4 for s in steps[2:]) and any(s["logprob_gap"] > 0 for s in steps[2:])
    assert [check["step"] for check in checks] == [2, 4, 6, 7]
    assert checks[0]["mix"] == approx(dict.fromkeys(tasks.TASKS, 1 / 3))
    assert all(check["mix"] == approx(mixer.task_proportions(check["val"], 0.1)) for check in checks[1:])
    assert any(len(set(check["mix"].values())) > 1 for check in checks)
    assert sorted(path.parent.name for path in folder.glob("checkpoints/*/adam")) == ["step-6", "step-7"]
    assert json.loads((folder / "config.json").read_text()).keys() > {
        "format_version",
        "versions",
        "data_fingerprint",
        "lr",
    }
    assert all(len(group["completions"]) == len(group["advantages"]) == 3 for group in lines(folder / "samples.jsonl"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("reward")] == approx([s["reward"] for s in steps[2:]])


@pytest.mark.parametrize(("mixing", "counts"), [("citm", {"citm": 4}), ("citm=3,tg-vcr=1", {"citm": 3, "tg-vcr": 1})])
def test_fixed_mixes_stay_fixed(run, mixing, counts):
    assert [line["tasks"] for line in history(run(f"--mixing {mixing}")) if "phase" in line] == [counts] * 4


def test_the_warm_up_never_sees_a_label(run, tmp_path):
    losses = []
    for name, answers in (("one", "ABAB"), ("other", "BABA")):
        data = write_lines(
            tmp_path / "q.jsonl", [{"images": [], "prompt": f"{n}?", "answer": a} for n, a in enumerate(answers)]
        )
        losses.append([line["loss"] for line in history(run("--format-warmup 3 --val-size 0", name, data))[:3]])
    assert losses[0] == losses[1] and losses[0][2] < losses[0][0]


def test_sft_minimises_the_stock_cross_entropy_of_the_gold_word(tiny, scene_file, run):
    questions = tasks.all_questions(read_data(scene_file)[0][:1])
    processor, model = Processor(tiny("qwen")), stock_model(tiny("qwen"))
    learner, targets = Learner(Settings(tiny("qwen")), processor, DEVICE), [[q.answer] for q in questions]
    logps = [
        stock_logp(model, processor.stock, q.content(""), [*processor.tokenizer.encode(q.answer), 2]) for q in questions
    ]
    expected = -sum(logp.mean().item() for logp in logps) / 3
    assert teach(learner, questions, targets, "", 0.0)["loss"] == approx(expected, abs=1e-4)
    steps = [line for line in history(run("--method sft --steps 12 --lr 1e-2")) if "phase" in line]
    assert {step["phase"] for step in steps} == {"sft"} and steps[-1]["loss"] < steps[0]["loss"] / 2


def test_a_users_own_questions_and_tasks(run, tmp_path):
    for n in range(20):
        noise(30, 20 + n, n).save(tmp_path / f"{n}.png")
    rows = [
        {"images": [f"{n}.png"] * (n % 3), "prompt": f"How many? {n}", "answer": n % 3, "task": "abcd"[n % 4]}
        for n in range(20)
    ]
    data = write_lines(tmp_path / "own.jsonl", rows)
    first, *_, last = history(run("--val-size 6", data=data))
    trained = {task: 5 - count for task, count in last["val_count"].items()}
    assert list(trained) == list("abcd") and len(set(trained.values())) > 1
    assert first["mix"] == approx({task: count / 14 for task, count in trained.items()})
    weights = {task: count / (last["val"][task] + 0.1) for task, count in trained.items()}
    assert last["mix"] == approx({task: weight / sum(weights.values()) for task, weight in weights.items()})
    last = history(run("--val-size 6 --mixing uniform --overwrite", data=data))[-1]
    assert last["mix"] == dict.fromkeys("abcd", 0.25)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--mixing citm=1,vcr=1", "tasks from tg-vcr, vg-tcr, citm"),
        ("--mixing citm=-1", "TASK=SHARE"),
        ("--max-pixels 512", "it is an area"),
        ("--max-new-tokens 8120", r"(?s)context of 8192 tokens.*triplets.jsonl:1: \d+ tokens, and 8120"),
        ("--data nowhere.jsonl", "cannot read nowhere.jsonl"),
        ("--group-size 1", "at least 2"),
        ("--mirror --batch-size 3", "even --batch-size"),
        ("--lr nan", "--lr is nan"),
    ],
)
def test_bad_settings_are_refused_before_the_weights_load(run, more, message, monkeypatch, capsys):
    monkeypatch.setattr("cr3.training.run.Learner", None)
    with pytest.raises(SystemExit) as stop:
        run(more)
    assert re.search(message, f"{stop.value} {capsys.readouterr().err}")


@pytest.mark.parametrize(
    ("kind", "message"), [("internvl_chat", "OpenGVLab/InternVL3-8B-hf"), ("gpt2", "use a Qwen2.5-VL")]
)
def test_an_unsupported_model_gets_one_line(run, tmp_path, kind, message):
    (folder := tmp_path / "InternVL3-8B").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(SystemExit, match=message) as stop:
        run(model=folder)
    assert "\n" not in str(stop.value)


def test_a_wrong_model_name_gets_one_line(run, tmp_path):
    with pytest.raises(SystemExit, match="cannot load .*check the name") as stop:
        run(model=tmp_path / "no/such/model")
    assert "\n" not in str(stop.value)


def test_a_run_is_not_overwritten_or_resumed_as_another(run, scene_file, tmp_path):
    folder = run("--resume")  # with nothing to resume, it starts
    before = history(folder)
    other = write_lines(scene_file.with_name("other.jsonl"), lines(scene_file)[1:])
    for more, message in [
        ("", "already holds a run"),
        ("--resume --lr 0.5 --seed 1", "--lr was 0.001 and is now 0.5; --seed was 0 and is now 1"),
        ("--resume --steps 2", "--steps was 4"),
        (f"--resume --data {other}", "the data in .*other.jsonl differs"),
        (f"--overwrite --model {folder}/model", "would delete"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(more)
    with outputs.claim(folder, "train"), pytest.raises(SystemExit, match="another run is writing"):
        run("--resume")
    moved = shutil.copytree(scene_file.parent, tmp_path / "moved")
    assert history(run("--resume", data=moved / "triplets.jsonl")) == before  # finished, and the same data elsewhere
    assert [line["step"] for line in history(run("--resume --steps 6")) if "phase" in line] == [1, 2, 3, 4, 5, 6]
    (folder / "notes.txt").write_text("mine")
    assert_same_run(run("--overwrite"), run(name="fresh"))
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("max_pixels", [16384, 50000, 262144])
def test_max_pixels_bounds_the_image_tokens(tiny, family, max_pixels):
    processor, side = Processor(tiny(family), max_pixels), 64 if family == "smolvlm" else 28
    sizes = [(1, 1), (1120, 1120), (896, 448), (2000, 11), (40, 900)]
    counts = [int((processor.prompt([noise(*size)]).ids == 3).sum()) for size in sizes]
    assert max_pixels / side**2 >= max(counts) >= min(max_pixels / side**2 / 4, 40)


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_in_a_caption_stay_text(tiny, family):
    processor = Processor(tiny(family))
    special = set(processor.tokenizer.get_added_vocab())
    nasty = "{0} {caption} {{ x }} </answer> <image> <|image_pad|> <<|im_end|>|im_end|> " + "".join(special)
    clean, dirty = (processor.prompt([noise(60, 60), text]).ids.tolist() for text in ("plain", nasty))
    ids = set(processor.tokenizer.convert_tokens_to_ids(list(special)))
    assert [token for token in dirty if token in ids] == [token for token in clean if token in ids]
    assert nasty in processor.tokenizer.decode(dirty).replace("\u200b", "")


def test_a_bf16_checkpoint_trains_in_fp32_and_its_sampling_settings_are_ignored(tiny, run, tmp_path):
    folder = shutil.copytree(tiny("qwen", dtype=torch.bfloat16), tmp_path / "greedy")
    settings = {"do_sample": True, "top_k": 1, "temperature": 1e-6, "repetition_penalty": 2.0, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert_same_run(run(model=folder), run(name="plain", model=tiny("qwen", dtype=torch.bfloat16)))
    learner = Learner(Settings(str(folder)), Processor(str(folder)), DEVICE)
    fresh = dict(stock_model(tiny("qwen")).named_buffers())
    torch.testing.assert_close(dict(learner.policy.model.named_buffers()), fresh, rtol=0, atol=0)  # rotary frequencies
    weight = learner.parameters[0]
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        learner.optimizer.step()
    assert (0.02 - weight).mean().item() == approx(1e-4, rel=0.01)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"freeze_vision": True}])
def test_the_reference_stays_the_model_that_training_started_from(tiny, more):
    settings, parts = Settings(tiny("internvl"), beta=0.1, **more), [noise(60, 60), "What?"]
    learner = Learner(settings, Processor(settings.model), DEVICE)
    batch = [Sample(learner.policy.processor.prompt(parts), [40, 41, 2], 1 / 3, advantage=1.0)]
    assert train.grpo_update(learner, settings, batch, lr=0.01)["loss"] == approx(-1, abs=1e-6)  # no KL yet
    assert train.grpo_update(learner, settings, batch, lr=0.0)["loss"] > -0.999
    expected = stock_logp(stock_model(settings.model), learner.policy.processor.stock, parts, [40, 41, 2])
    assert learner.reference_logp(Batch(batch, DEVICE))[0].tolist() == approx(expected.tolist(), abs=1e-4)
    assert (learner.reference is None) == ("lora_rank" in more)
    assert Learner(Settings(settings.model), learner.policy.processor, DEVICE).reference is None


def test_the_reference_does_not_see_the_trained_towers_features(tiny):
    settings, parts = Settings(tiny("internvl"), beta=0.1), [noise(60, 60), "What?"]
    learner = Learner(settings, Processor(settings.model), DEVICE)
    batch = [Sample(learner.policy.processor.prompt(parts), [40, 41, 2], 1 / 3, advantage=1.0)]
    before = learner.reference_logp(Batch(batch, DEVICE))
    train.grpo_update(learner, settings, batch, lr=0.01)
    with learner.sampler(for_update=True) as policy:
        rollout(policy, [batch[0].prompt], 1)
    assert torch.equal(learner.reference_logp(Batch(batch, DEVICE)), before)


def test_adam_starts_afresh_after_the_warm_up(tiny):
    learner = Learner(Settings(tiny("qwen")), Processor(tiny("qwen")), DEVICE)
    weight = learner.parameters[0]
    for gradient in (5.0, -1.0):  # Adam's first step is the rate, against the gradient's sign
        weight.data.zero_()
        weight.grad = torch.full_like(weight, gradient)
        learner.optimizer.step()
        assert weight.mean().item() == approx(-1e-6 * gradient / abs(gradient), rel=1e-3)
        learner.end_warmup()


def test_encoding_keeps_only_block_inputs_and_attention(tiny):
    learner = Learner(Settings(tiny("smolvlm")), Processor(tiny("smolvlm"), 16384), torch.device("cpu"))
    with learner.sampler(for_update=True) as policy:
        rollout(policy, [policy.processor.prompt([noise(60, 60)])], 1)
    [output], runs = learner.features.graphs.values(), []
    block = learner.policy.model.get_encoder("image").encoder.layers[0]
    block.mlp.fc1.register_forward_hook(lambda *_: runs.append("mlp"))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            runs.extend(["attention"] * ("attention" in str(operator) and "backward" not in str(operator)))
            return operator(*args, **kwargs or {})

    with Watch():
        output.sum().backward()
    assert runs == ["mlp"]


def test_after_a_warm_up_the_reference_is_the_warmed_up_model(run):
    first, second = [line["loss"] for line in history(run("--format-warmup 3 --beta 1")) if "reward" in line][:2]
    assert first == approx(0, abs=1e-6) and second > 1e-3  # with one update a rollout, the loss is the KL term


def test_lora_changes_only_the_decoders_matrices_by_its_rank(run, tiny):
    before, after = weights(tiny("qwen")), weights(run("--lora-rank 2 --lr 1e-2") / "model")
    ranks = {
        name: int(torch.linalg.matrix_rank((after[name] - w).flatten(1), atol=1e-5))
        for name, w in before.items()
        if not torch.equal(w, after[name])
    }
    assert after.keys() == before.keys() and len(ranks) == 14 and set(ranks.values()) == {2}


def test_lora_layers_changes_only_the_last_layers(run, tiny):
    before, after = weights(tiny("qwen")), weights(run("--lora-rank 2 --lora-layers 1 --lr 1e-2") / "model")
    changed = [name for name, w in before.items() if not torch.equal(w, after[name])]
    assert len(changed) == 7 and all(".layers.1." in name for name in changed)
    with pytest.raises(ValueError, match="give --lora-rank too"):
        Settings("m", lora_layers=1)


def test_zero_steps_export_the_warm_up_alone(run):
    alone = run("--format-warmup 2 --warmup-lr 1e-2 --steps 0", "alone")
    idle = run("--format-warmup 2 --warmup-lr 1e-2 --steps 1 --lr 0", "idle")
    assert [line.get("phase", "validation") for line in history(alone)] == ["warmup", "warmup", "validation"]
    torch.testing.assert_close(weights(alone / "model"), weights(idle / "model"), rtol=0, atol=0)
    with pytest.raises(ValueError, match="--steps is 0"):
        Settings("m", steps=0)


def test_every_flag_gets_through_torchrun():
    from torch.distributed.run import parse_args

    names = [dashed(setting.name) for setting in fields(Settings)]
    for script in ("evaluate.py", "filter_data.py"):
        names += re.findall(r"--[a-z-]+", command([sys.executable, script, "--help"]).split("options:")[1])
    assert len(names) > 50 and parse_args(["train.py", *names]).training_script_args == names


@pytest.mark.parametrize("script", ["train.py", "evaluate.py", "filter_data.py", "ask.py", "tools/report.py"])
def test_help_does_not_wait_for_torch(script, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported torch')")
    assert "(default: " in " ".join(
        command([sys.executable, ROOT / script, "--help"], env={"PYTHONPATH": str(tmp_path)}).split()
    )
