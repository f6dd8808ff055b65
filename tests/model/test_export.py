"""What a run leaves loads elsewhere: model/ under transformers 4.57, adapter/ in peft, and a checkpoint as --model."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ask
import evaluate
import rollout
import train
from cr3 import launch
from cr3.errors import UserError
from cr3.model import export as exporting
from cr3.model.export import Export
from cr3.model.prompts import Processor
from helpers import (
    ON_CPU,
    ROOT,
    assert_same_run,
    export,
    flags,
    policy_of,
    run_ranks,
    train_with_random_reward,
    weights,
)
from oracle import noise, stock_inputs, stock_model

TRANSFORMERS_4 = Path(sys.prefix) / "transformers-4"
SFT = "--method sft --steps 1 --val-size 0 --batch-size 2"
PARTS = [noise(400, 300), "Which?"]


def trained(model, data, out, more=""):
    train.main(flags(model, data, out, f"{SFT} {more}"))
    return out


def logits(model, processor):
    with torch.no_grad():
        return model(**stock_inputs(processor, PARTS)).logits


def names_in(folder):
    return {name for file in Path(folder).glob("*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


# model/


@pytest.fixture(scope="module")
def old_library(tmp_path_factory):
    """A folder of models that transformers 4.57 has saved, and the process in which it waits for their exports."""
    if not TRANSFORMERS_4.exists():
        pytest.skip(f"needs transformers 4.57 in {TRANSFORMERS_4}: `make test` puts it there")
    folder = tmp_path_factory.mktemp("hub")
    path = os.pathsep.join(map(str, [TRANSFORMERS_4, ROOT / "tools"]))
    with subprocess.Popen(
        [sys.executable, ROOT / "tests/under_transformers_4.py", folder],
        env=os.environ | ON_CPU | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline()
        yield folder, process


@pytest.mark.parametrize("family", ["qwen", "qwen3", "internvl", "smolvlm"])
def test_transformers_4_loads_the_export_with_the_sources_logits_and_the_trained_image_size(
    old_library, scene_file, family
):
    folder, process = old_library
    export = trained(folder / family, scene_file, folder / f"{family}-run", "--lr 0") / "model"
    ours = Processor(str(folder / family), 16384).prompt(PARTS)
    print(family, int((ours.ids == 3).sum()), file=process.stdin, flush=True)
    assert process.stdout.readline() == "ok\n"

    assert names_in(export) == names_in(folder / family)  # vLLM goes by the names
    processor = transformers.AutoProcessor.from_pretrained(export)
    assert stock_inputs(processor, PARTS)["input_ids"][0].tolist() == ours.ids.tolist()
    assert torch.equal(logits(stock_model(export), processor), logits(stock_model(folder / family), processor))
    assert Processor(str(export)).max_pixels == 16384
    assert json.loads((export / "config.json").read_text())["tie_word_embeddings"] == (family == "qwen")


def test_a_head_that_is_falsely_said_to_be_tied_is_exported_as_untied(tiny, scene_file, tmp_path):
    source = shutil.copytree(tiny("internvl"), tmp_path / "source")
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_json(source / "generation_config.json", temperature=0.5)  # without do_sample, which save_pretrained() refuses
    (source / "trainer_state.json").write_text("{}")
    export = trained(source, scene_file, tmp_path / "run") / "model"
    config = json.loads((export / "config.json").read_text())
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False
    assert json.loads((export / "generation_config.json").read_text())["temperature"] == 0.5
    assert names_in(export) == names_in(source) and not (export / "trainer_state.json").exists()


def test_an_export_is_whole_when_its_source_has_gone_meanwhile(tiny, tmp_path):
    source = str(shutil.copytree(tiny("qwen"), tmp_path / "source"))
    policy = policy_of(source, Processor(source, 16384))
    planned = Export(policy.model, policy.processor, {})
    shutil.rmtree(source)
    planned.write(tmp_path / "model")
    assert Processor(str(tmp_path / "model")).max_pixels == 16384
    torch.testing.assert_close(weights(tmp_path / "model"), weights(tiny("qwen")), rtol=0, atol=0)


def export_in_shards(argv):
    """No tensor of an earlier shard is alive when the next is made."""
    rounded, saved, alive = exporting.rounded, [], []

    def watched(*arguments):
        assert not any(tensor() is not None for tensor in saved)
        alive.append(weakref.ref(tensor := rounded(*arguments).clone()))
        return tensor

    def save(tensors, file, *rest):
        save_file(tensors, file, *rest)
        saved.extend(alive)

    exporting.SHARD_BYTES, exporting.rounded, exporting.save_file = 50_000, watched, save
    train.main(argv)


@pytest.mark.parametrize("count", [1, 2])
def test_the_export_is_written_a_shard_at_a_time_with_the_same_weights(tiny, scene_file, tmp_path, count):
    argv = flags(tiny("qwen", dtype=torch.bfloat16), scene_file, tmp_path, f"{SFT} --lora-rank 2 --resume")
    train.main(argv)
    whole = stock_model(tmp_path / "model").state_dict()
    run_ranks(count, export_in_shards, argv)
    assert len(list(tmp_path.glob("model/model-*.safetensors"))) > 3
    assert not (tmp_path / "model/model.safetensors").exists()
    torch.testing.assert_close(stock_model(tmp_path / "model").state_dict(), whole, rtol=0, atol=0)


def test_a_tensors_name_and_not_its_first_numbers_seeds_its_rounding():
    state = {name: torch.full((1000,), 1.501) for name in "ab"}
    a, b = (exporting.rounded(state, name, torch.bfloat16, False) for name in "ab")
    state["a"][0] += 1e-6  # as on another number of ranks
    assert not torch.equal(a, b) and torch.equal(exporting.rounded(state, "a", torch.bfloat16, False)[1:], a[1:])


def test_an_export_and_a_checkpoint_are_asked_with_the_limit_that_they_were_trained_with(
    stopped, scene_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(rollout, "rollout", asked := Mock(wraps=rollout.rollout))
    for number, model in enumerate([stopped / "two/model", stopped / "two/checkpoints/step-1"]):
        evaluate.main(f"--model={model} --benchmark=triplets={scene_file} --limit=1 --out={tmp_path}/{number}".split())
        assert json.loads((tmp_path / f"{number}/results.json").read_text())["triplets"]["max_new_tokens"] == 5
        ask.main([f"--model={model}", "--prompt=What?"])
        assert asked.call_args.args[2] == 5


def test_what_a_run_adds_to_the_config_leaves_the_rest_as_the_source_had_it(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen"), tmp_path / "source")
    edit_json(source / "config.json", transformers_version="4.41.2")
    policy = policy_of(str(source), Processor(str(source), 20000))
    export(tmp_path / "model", policy.model, policy.processor, cr3_instruction="Be brief.")
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, tmp_path / "model"))
    assert after == before | {"cr3_max_pixels": 20000, "cr3_source_pixels": 1003520, "cr3_instruction": "Be brief."}


# adapter/


@pytest.mark.parametrize(("family", "count"), [("qwen", 1), ("qwen3", 2), ("internvl", 1)])
def test_peft_loads_the_adapter_with_the_exports_logits(tiny, scene_file, tmp_path, family, count):
    import peft

    run_ranks(count, train.main, flags(tiny(family), scene_file, tmp_path, f"{SFT} --lora-rank 3 --lr 0.02"))
    base = peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    expected = logits(stock_model(tmp_path / "model"), processor)
    assert (logits(stock_model(base), processor) - expected).abs().max() > 0.1
    adapted = peft.PeftModel.from_pretrained(stock_model(base), tmp_path / "adapter")
    torch.testing.assert_close(logits(adapted, processor), expected, atol=1e-4, rtol=0)
    assert peft.get_peft_model_state_dict(adapted).keys() == names_in(tmp_path / "adapter")


# A checkpoint as --model


def assert_is_the_export(name, export):
    processor = Processor(str(name))
    assert processor.max_pixels == 16384
    ours, theirs = policy_of(str(name), processor).model, stock_model(export).cpu()
    torch.testing.assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "count", "more"),
    [("qwen", 2, ""), ("internvl", 1, "--lora-rank 2"), ("smolvlm", 1, "--freeze-vision --beta 0.1 --format-warmup 1")],
)
def test_a_checkpoint_is_the_model_that_was_exported_at_its_step(tiny, scene_file, tmp_path, family, count, more):
    model = tiny(family, tied=family == "qwen")
    run_ranks(count, train_with_random_reward, flags(model, scene_file, tmp_path, f"--steps 1 --val-size 0 {more}"))
    [step] = (tmp_path / "checkpoints").glob("step-*")
    assert_is_the_export(step, tmp_path / "model")


@pytest.fixture(scope="module")
def stopped(tiny, scene_file, tmp_path_factory):
    """A LoRA run of two steps, started with relative paths, and in `first` the same run's first step alone."""
    folder = tmp_path_factory.mktemp("stopped")
    shutil.copytree(tiny("qwen"), folder / "models/base")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        trained("models/base", scene_file, "runs/two", "--lora-rank 2 --lr 0.05 --steps 2 --save-every 1")
        trained("models/base", scene_file, "runs/first", "--lora-rank 2 --lr 0.05")
    return folder / "runs"


def test_the_commands_take_a_checkpoint_as_they_take_its_export(stopped, scene_file, tmp_path, capsys):
    models = {"step": stopped / "two/checkpoints/step-1", "export": stopped / "first/model"}
    noise(60, 60).save(tmp_path / "image.png")
    replies = []
    for name, model in models.items():
        capsys.readouterr()
        ask.main([f"--model={model}", f"--image={tmp_path}/image.png", "--prompt=What?", "--max-new-tokens=6"])
        replies.append(capsys.readouterr().out)
        asked = [f"--model={model}", f"--benchmark=triplets={scene_file}", "--limit=4", "--max-new-tokens=6"]
        run_ranks(2 if name == "step" else 1, evaluate.main, [*asked, f"--out={tmp_path}/eval-{name}"])
        trained(model, scene_file, tmp_path / name)
    assert replies[0] == replies[1]
    one, other = (sorted((tmp_path / f"eval-{name}").glob("*.tsv"))[0].read_text() for name in models)
    assert one == other
    assert_same_run(tmp_path / "step", tmp_path / "export")
    assert weights(tmp_path / "step/model").keys() == weights(stopped / "first/model").keys()
    assert_is_the_export(tmp_path / "step/checkpoints/step-1", tmp_path / "step/model")  # a checkpoint on a checkpoint


def test_bf16_keeps_an_adapter_that_merging_would_round_away(stopped, scene_file, tmp_path, monkeypatch):
    step = stopped / "two/checkpoints/step-2"
    argv = [
        f"--model={step}",
        f"--benchmark=triplets={scene_file}",
        "--limit=4",
        "--max-new-tokens=1",
        f"--out={tmp_path}",
    ]
    monkeypatch.setattr(evaluate, "greedy_replies", asked := Mock(wraps=evaluate.greedy_replies))
    evaluate.main([*argv, "--bf16"])
    got = asked.call_args.args[0].model.state_dict()
    base = policy_of(str(stopped.parent / "models/base")).model.state_dict()
    assert all(torch.equal(got[name], base[name].bfloat16()) for name in base)
    adapters = load_file(stopped / "two/adapter/adapter_model.safetensors")
    assert len(got) == len(base) + len(adapters)
    for name, matrix in adapters.items():
        ours = name.removeprefix("base_model.model.").replace("A.weight", "a").replace("B.weight", "b")
        assert torch.equal(got[ours], matrix.bfloat16())
    with pytest.raises(SystemExit, match="another bf16"):
        evaluate.main(argv)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_ask_keeps_adapters_apart_just_where_it_computes_in_bf16(stopped, has_bf16, monkeypatch):
    step = str(stopped / "two/checkpoints/step-2")
    monkeypatch.setattr(launch, "has_bf16", lambda device: has_bf16)
    monkeypatch.setattr(rollout, "rollout", asked := Mock(wraps=rollout.rollout))
    ask.main([f"--model={step}", "--prompt=What?", "--max-new-tokens=1"])
    got = asked.call_args.args[0].model.state_dict()
    adapters = load_file(stopped / "two/adapter/adapter_model.safetensors")
    assert sum("lora_" in name for name in got) == (len(adapters) if has_bf16 else 0)


def test_a_checkpoint_keeps_its_instruction_and_refuses_other_base_weights(tiny, scene_file, tmp_path):
    base = shutil.copytree(tiny("qwen"), tmp_path / "base")
    step = str(
        trained(base, scene_file, tmp_path / "run", "--freeze-vision --instruction Guess.") / "checkpoints/step-1"
    )
    assert Processor(step).instruction == Processor(str(tmp_path / "run/model")).instruction == "Guess."
    policy_of(step, Processor(step))
    shutil.copy(Path(tiny("qwen", spread=0.05)) / "model.safetensors", base)
    with pytest.raises(UserError, match="the weights of .*base are not those that it was trained from"):
        policy_of(step, Processor(step))


def test_an_evaluation_does_not_reuse_the_replies_of_a_replaced_checkpoint(stopped, scene_file, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stopped.parent, tmp_path / "copy"))
    argv = ["--model=runs/two/checkpoints/step-1", f"--benchmark=triplets={scene_file}", "--max-new-tokens=1"]
    evaluate.main([*argv, "--limit=1"])
    assert Path("runs/eval/two-step-1").is_dir()
    shutil.copytree("runs/two/checkpoints/step-2", "runs/two/checkpoints/step-1", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="another model"):
        evaluate.main([*argv, "--limit=1"])


def test_what_is_not_a_whole_checkpoint_is_refused_by_name(stopped, tiny, tmp_path):
    root = shutil.copytree(stopped.parent, tmp_path / "copy")
    run = root / "runs/two"

    def refused(model, message):
        with pytest.raises(SystemExit, match=message):
            ask.main([f"--model={model}", "--prompt=What?"])

    refused(run, "is a run folder.*give .*two/model$")
    refused(run / "adapter", "a part of one.*give .*two/model$")
    shutil.rmtree(run / "model")
    refused(run / "checkpoints/step-7", "give .*step-1 or .*step-2")
    refused(shutil.copytree(run / "checkpoints/step-1", tmp_path / "a/b/step-1"), "its run's config.json")
    (run / "checkpoints/step-2/.metadata").write_bytes(b"")
    refused(run / "checkpoints/step-2", "step-2")
    shutil.rmtree(root / "models/base")
    refused(run / "checkpoints/step-1", "needs the model that its run started from")
    shutil.copytree(tiny("smolvlm"), root / "models/base")
    refused(run / "checkpoints/step-1", "step-1")
