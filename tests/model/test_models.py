"""Any model folder trains rightly or is refused."""

import json
import random
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import save_file

import ask
import evaluate
import random_models
import rewards
import tasks
import test_core
import train
from cr3.fast import families
from cr3.fast.choice import load_for_inference, load_policy
from cr3.fast.policy import FastPolicy
from cr3.model import loading
from cr3.model.prompts import Processor
from helpers import flags, history, policy_of, run_ranks, weights
from oracle import DEVICE, noise, stock_inputs, stock_logp, stock_model
from policy import Policy

SFT = "--method sft --steps 1 --val-size 0 --batch-size 2"


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda family, **options: shutil.copytree(tiny(family, **options), tmp_path / "model")


@pytest.fixture
def refused(scene_file, tmp_path):
    """Each of these commands stops with one line that has this message."""

    def check(model, message, commands=(train,)):
        arguments = {
            train: flags(model, scene_file, tmp_path / "run", SFT),
            evaluate: [f"--model={model}", f"--benchmark=triplets={scene_file}", f"--out={tmp_path}/eval"],
            ask: [f"--model={model}", "--prompt=What?"],
        }
        for command in commands:
            with pytest.raises(SystemExit, match=message) as stop:
                command.main(arguments[command])
            assert "\n" not in str(stop.value)
        assert not (tmp_path / "run/config.json").exists()

    return check


def edit_json(file, edit):
    entries = json.loads(file.read_text())
    edit(entries)
    file.write_text(json.dumps(entries))


# Qwen3-VL, Qwen2-VL and SmolVLM2, held to the oracles of test_core.py


@pytest.fixture(autouse=True)
def image_sizes(monkeypatch):
    for family, pixels in {"qwen2": 112 * 112, "qwen3": 128 * 128, "smolvlm2": 5 * 128 * 128}.items():
        monkeypatch.setitem(test_core.PIXELS, family, pixels)


@pytest.mark.parametrize("family", random_models.RELATIVES)
def test_sampling_training_and_the_stock_forward_agree(tiny, family):
    test_core.test_sampling_training_and_the_stock_forward_agree(tiny, family, {}, plain=False)


@pytest.mark.parametrize(
    ("family", "recompute", "budget"), [("qwen3", "off", 10_000), ("qwen3", "on", 70), ("qwen2", "on", 10_000)]
)
def test_the_gradient_is_that_of_the_stock_forward(tiny, monkeypatch, family, recompute, budget):
    test_core.test_the_gradient_is_that_of_the_stock_forward(tiny, family, monkeypatch, recompute, budget, False, False)


def test_qwen3s_tower_runs_once_for_the_rollout_and_the_gradient(tiny):
    test_core.test_one_pass_of_the_tower_serves_the_rollout_and_the_gradient(tiny, "qwen3", budget=1)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}])
def test_qwen3s_greedy_rollouts_equal_generate(tiny, changes):
    policy = test_core.learner_for(tiny("qwen3"), "qwen3", **changes).policy
    test_core.test_greedy_rollouts_equal_generate_alone_and_in_a_batch(tiny, "qwen3", policy)


@pytest.mark.parametrize("family", random_models.RELATIVES)
def test_a_run_exports_what_it_trained(tiny, scene_file, tmp_path, family):
    train.main(flags(tiny(family, tied=True), scene_file, tmp_path, SFT))
    policy = policy_of(f"{tmp_path}/checkpoints/step-1")
    parts = [noise(300, 200), "Which?"]
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    expected = stock_logp(stock_model(tmp_path / "model"), processor, parts, [40, 2]).tolist()
    assert policy.logp([policy.processor.prompt(parts)], [[40, 2]])[0].tolist() == approx(expected, abs=1e-4)
    assert stock_logp(stock_model(tiny(family, tied=True)), processor, parts, [40, 2]).tolist() != approx(expected)


def test_without_num2words_smolvlm2_says_how_to_get_it(tiny, refused, monkeypatch):
    folder = tiny("smolvlm2")
    monkeypatch.setattr(sys.modules[transformers.SmolVLMProcessor.__module__], "num2words", None)
    refused(folder, "pip install num2words")


# The start-up check


def internvl_around(folder, decoder, **more):
    """An InternVL model with another kind of decoder."""
    text = random_models.decoder(64, 96, 2, 4, 2, vocab_size=608, model_type=decoder, head_dim=16, **more)
    tower = {"hidden_size": 16, "intermediate_size": 32, **random_models.TINY_TOWERS["internvl"]}
    text |= {"max_position_embeddings": 8192, "eos_token_id": 2, "pad_token_id": 0, "bos_token_id": None}
    config = transformers.InternVLConfig(text_config=text, vision_config=tower, image_token_id=3)
    return random_models.save_random(folder, "internvl", config, spread=0.2)


FULL = ["full_attention"] * 2
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "rope_parameters": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("decoder", "more", "message"),
    [
        ("gemma3_text", {"sliding_window": 4096}, "a sliding window of 4096"),
        ("mistral", {"sliding_window": 512}, "a sliding window of 512"),
        ("gemma2", {"layer_types": FULL}, "a cap on its attention scores"),
        ("gpt_oss", EXPERTS, "a sliding window of 128"),
        ("gpt_oss", EXPERTS | {"layer_types": FULL}, "attention sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("gemma3_text", {"layer_types": FULL, "use_bidirectional_attention": True}, "the fast one disagrees"),
        ("doge", {}, "the fast one disagrees with it: it fails with"),
    ],
)
def test_a_decoder_that_the_fast_policy_would_misread_gets_the_plain_one(tmp_path, capsys, decoder, more, message):
    folder, parts = internvl_around(tmp_path, decoder, **more), [noise(90, 60), "Which?"]
    policy = load_for_inference(Processor(folder), DEVICE, torch.float32)
    assert type(policy) is Policy and re.search(f"Using the plain policy.*{message}", capsys.readouterr().out)
    expected = stock_logp(stock_model(folder), policy.processor.stock, parts, [40, 41]).tolist()
    assert policy.logp([policy.processor.prompt(parts)], [[40, 41]])[0].tolist() == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("decoder", "more"),
    [("qwen3", {}), ("gemma3_text", {"sliding_window": 8192}), ("qwen2", {"use_sliding_window": True})],
)
def test_another_decoder_and_a_window_that_never_bites_are_accepted(tmp_path, decoder, more):
    folder = internvl_around(tmp_path, decoder, **more)
    policy, parts = policy_of(folder, Processor(folder)), [noise(90, 60), "Which?"]
    expected = stock_logp(stock_model(folder), policy.processor.stock, parts, [40, 41]).tolist()
    assert policy.logp([policy.processor.prompt(parts)], [[40, 41]])[0].tolist() == approx(expected, abs=1e-4)


def test_qwens_window_is_seen_in_the_config(copy_of):
    folder = copy_of("qwen")
    window = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 1, "layer_types": None}
    edit_json(folder / "config.json", lambda config: config["text_config"].update(window))
    assert "sliding window of 4096" in families.why_not(Processor(str(folder)).config)


def test_a_quantized_model_is_refused(copy_of, refused):
    folder = copy_of("qwen")
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))
    refused(folder, "is quantized.*delete quantization_config")


def test_every_command_checks_and_a_missing_deepstack_shows(tiny, scene_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(families.BY_MODEL_TYPE, "qwen3_vl", families.QWEN)
    short = [f"--model={tiny('qwen3')}", "--max-new-tokens=2"]
    train.main(flags(tiny("qwen3"), scene_file, tmp_path / "run", SFT))
    evaluate.main([*short, f"--benchmark=triplets={scene_file}", "--limit=1", f"--out={tmp_path}/eval"])
    ask.main([*short, "--prompt=What?"])
    assert "".join(capsys.readouterr()).count("the fast one disagrees with it: in training") == 3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: invalid argument")])
def test_a_fault_of_the_device_is_reported_as_itself(tiny, monkeypatch, error):
    monkeypatch.setattr(FastPolicy, "start", Mock(side_effect=error))
    with pytest.raises(type(error), match=str(error)):
        policy_of(tiny("qwen"))


def train_without_deepstack(argv):
    families.BY_MODEL_TYPE["qwen3_vl"] = families.QWEN
    train.main(argv)


def test_the_check_works_on_two_ranks_and_in_bf16(tiny, scene_file, tmp_path):
    argv = flags(tiny("qwen3"), scene_file, tmp_path / "run", f"{SFT} --dtype bf16 --overwrite")
    for main, said in ((train_without_deepstack, "the fast one disagrees"), (train.main, "Using the fast policy")):
        run_ranks(2, main, argv, log=tmp_path / "log")
        assert said in (tmp_path / "log-0").read_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_in_the_cached_steps_alone_shows(tiny, capsys, monkeypatch, dtype):
    policy_of(tiny("qwen"), dtype=dtype)
    decoder = FastPolicy.decoder

    def late(self, embeddings, positions, attend):
        return decoder(self, embeddings, positions + 3 * (positions.shape[-1] == 1), attend)

    monkeypatch.setattr(FastPolicy, "decoder", late)
    assert type(load_policy(Processor(tiny("qwen")), DEVICE, dtype)) is Policy
    assert "in sampling" in capsys.readouterr().out


def test_the_check_leaves_no_trace(tiny):
    processor = Processor(tiny("smolvlm", dtype=torch.bfloat16))

    def state():
        return random.getstate(), torch.get_rng_state().tolist(), len(processor.prompt([noise(300, 300)]))

    before = state()
    policy = load_policy(processor, DEVICE, torch.float32)
    assert state() == before and not policy.features.kept
    assert all(parameter.grad is None and parameter.dtype == torch.bfloat16 for parameter in policy.parameters())


# Weights


def test_missing_renamed_and_misshapen_weights_are_named(copy_of, refused):
    folder = copy_of("qwen")
    saved = {name: tensor.clone() for name, tensor in weights(folder).items()}
    [name] = [name for name in saved if name.endswith("layers.1.mlp.up_proj.weight")]
    others = {key: tensor for key, tensor in saved.items() if key != name}
    file = folder / "model.safetensors"

    save_file(others, file)
    refused(folder, r"lacks \S*layers.1.mlp.up_proj.weight\. ", (train, evaluate, ask))
    save_file(others | {name.replace(".weight", ".base_layer.weight"): saved[name]}, file)
    refused(folder, r"lacks \S*up_proj.weight; .* does not know: \S*up_proj.base_layer.weight")
    save_file({f"module.{key}": tensor for key, tensor in saved.items()}, file)
    refused(folder, r"lacks .* and \d+ more; .* does not know: module\.")
    save_file(others | {name: saved[name][:5]}, file)
    refused(folder, r"other shapes .*layers.1.mlp.up_proj.weight")
    save_file(others | {name: saved[name] * torch.nan}, file)
    refused(folder, "not numbers")
    file.write_bytes(file.read_bytes()[:-100])
    refused(folder, "damaged")


def test_a_tied_head_is_not_missing_and_internvls_untied_one_is(tiny, copy_of, refused):
    assert not any("lm_head" in name for name in weights(tiny("internvl", tied=True)))
    model = loading.load_model(tiny("internvl", tied=True))
    assert model.lm_head.weight is model.get_input_embeddings().weight

    folder = copy_of("internvl", tied=True)  # the hub's config leaves both settings out
    for part in (lambda config: config, lambda config: config["text_config"]):
        edit_json(folder / "config.json", lambda config, part=part: part(config).pop("tie_word_embeddings"))
    refused(folder, "lacks lm_head.weight")


# Chat templates


def test_a_template_in_the_tokenizers_config_alone_works(tiny, copy_of, scene_file, tmp_path):
    folder = copy_of("qwen")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    for name, model in {"moved": folder, "plain": tiny("qwen")}.items():
        train.main(flags(model, scene_file, tmp_path / name, SFT))
    assert history(tmp_path / "moved") == history(tmp_path / "plain")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "moved/model").chat_template == template


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ 'user: ' + messages[0].content }}", "cannot place an image"),
        ("{{ messages[0].content }}", "places 0 of"),
        ("{{ '<|image_pad|>' if messages[0].content[1] }}{{ messages[0].content[-1].text }}", "places 1 of"),
        (
            "{{ '<|image_pad|>' * (messages[0].content | length // 2) }}{{ messages[0].content[-1].text }}",
            "leaves out some",
        ),
        ("{% if %}", "cannot place an image"),
    ],
)
def test_a_template_that_places_no_image_is_refused(copy_of, refused, template, message):
    file = copy_of("qwen") / "chat_template.jinja"
    file.write_text(template) if template else file.unlink()
    refused(file.parent, message)


@pytest.mark.parametrize(("family", "opening"), [("qwen", "<think>\n"), ("smolvlm", "<think>")])
def test_a_template_that_opens_the_thought_can_earn_the_format_reward(copy_of, family, opening):
    file = copy_of(family) / "chat_template.jinja"
    file.write_text(file.read_text().replace("assistant\n", f"assistant\n{opening}"))
    policy = policy_of(str(file.parent), processor := Processor(str(file.parent)))
    prompt = processor.prompt([noise(60, 60), "Which?"]).ids.tolist()
    assert prompt == stock_inputs(processor.stock, [noise(60, 60), "Which?"])["input_ids"][0].tolist()

    target = processor.reply(tasks.tagged_reply("A"))  # what the warm-up teaches
    turn = processor.tokenizer.decode(prompt + target[:-1]).partition("assistant\n")[2]
    assert turn == policy.text(target) == f"{opening}Let me look.</think><answer>A</answer>"
    assert rewards.score(turn, "A")["reward"] == 2
    assert policy.text(processor.reply("A")) == "A"  # SFT's target
    assert rewards.format_reward(policy.text(processor.reply("Hm.<answer>A</answer>"))) == 0


# ask.py


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("\u4e00" * 3000, r"too long: \d+ tokens.* 8192"), ("a" * 1_000_001, "1,000,000"), ("caf\udce9", "not UTF-8")],
    ids=["tokens", "characters", "bytes"],
)
def test_ask_refuses_a_prompt_before_it_loads_the_weights(copy_of, prompt, message):
    folder = copy_of("qwen")
    Path(folder, "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=message):
        ask.main([f"--model={folder}", f"--prompt={prompt}"])
