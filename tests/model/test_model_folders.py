"""Model folders as people really have them: with tokens added, a tokenizer's last settings, more weights, or moved."""

import json
import shutil

import pytest
import torch
import transformers as hf
from pytest import approx
from safetensors.torch import save_file
from test_models import edit_json

import ask
import other_families
import train
from cr3.model.prompts import Processor
from helpers import history, weights, write_lines
from oracle import noise, stock_inputs, stock_logp, stock_model


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("qwen"), tmp_path / "here/base")


@pytest.fixture
def run(model, tmp_path):
    def run(*pairs, more="", model=model, out=tmp_path / "run", side=60):
        noise(side, side).save(tmp_path / "image.png")
        rows = [{"image": "image.png", "prompt": prompt, "answer": answer} for prompt, answer in pairs or [("?", "No")]]
        given = f"--model {model} --data {write_lines(tmp_path / 'rows.jsonl', rows)} --out {out} --resume"
        train.main(f"{given} --method sft --steps 1 --batch-size 1 --val-size 0 --max-new-tokens 4 {more}".split())
        return out

    return run


def with_tokenizer(model, change):
    processor = hf.AutoProcessor.from_pretrained(model)
    change(processor.tokenizer)
    processor.save_pretrained(model)
    return processor


def test_added_tokens_reach_the_model_and_those_of_the_chat_do_not(model, run):
    def add(tokenizer):
        tokenizer.add_tokens(["pneumothorax", "assistant", "image_pad"])
        tokenizer.add_tokens(["<|scan|>", "[ECG]"], special_tokens=True)

    stock = with_tokenizer(model, add)
    prompt = "<|scan|> [ECG] Is there a pneumothorax, assistant? image_pad"
    reply = [*stock.tokenizer.encode("[ECG]"), 2]
    expected = -stock_logp(stock_model(model), stock, [noise(60, 60), prompt], reply).mean()
    assert len(reply) == 2 and history(run((prompt, "[ECG]")))[0]["loss"] == approx(expected.item(), abs=1e-4)
    assert Processor(str(model)).prompt(["<|im_end|><|im_start|>"]).ids.tolist().count(2) == 1


@pytest.mark.parametrize("last_call", [{"truncation": True}, {"padding": "max_length", "pad_to_multiple_of": 8}])
def test_a_tokenizers_last_call_changes_no_prompt_and_no_reply(model, last_call):
    def encoded():
        processor = Processor(str(model))
        return [(processor.prompt([noise(60, 60), text]).ids.tolist(), processor.reply(text)) for text in texts]

    texts = ["The red circle is left. " * 30, "?"]
    before = encoded()
    with_tokenizer(model, lambda tokenizer: tokenizer("an earlier run", max_length=64, **last_call))
    assert encoded() == before


@pytest.mark.parametrize("listed", [0, [0, 5], None, "no file"])
def test_generate_stops_at_the_end_of_turn_that_training_has_taught(model, run, listed):
    edit_json(model / "generation_config.json", lambda config: config.update(eos_token_id=listed))
    edit_json(model / "config.json", lambda config: config["text_config"].update(eos_token_id=0))
    edit_json(model / "tokenizer_config.json", lambda config: config.update(eos_token="<|endoftext|>"))
    if listed == "no file":
        (model / "generation_config.json").unlink()
    export = run(("?", "circle"), more="--steps 15 --lr 0.01") / "model"
    processor = hf.AutoProcessor.from_pretrained(export)
    inputs = stock_inputs(processor, [noise(60, 60), "?"])
    tokens = stock_model(export).generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(tokens) == "circle<|im_end|>"


@pytest.mark.parametrize("layout", ["one file", "a file of its own", "pytorch_model.bin"])
def test_weights_that_transformers_does_not_load_stay_in_the_export(model, run, layout):
    loaded = {name: tensor.clone() for name, tensor in weights(model).items()}
    head = {"mtp.fc.weight": torch.randn(8, 4).bfloat16(), "model.layers.2.norm.weight": torch.ones(8)}
    if layout == "pytorch_model.bin":
        head["mtp.twin.weight"] = head["mtp.fc.weight"]  # one storage
    (model / "model.safetensors").unlink()
    if layout == "one file":
        save_file(loaded | head, model / "model.safetensors")
    elif layout == "pytorch_model.bin":
        torch.save(loaded | head, model / layout)
    else:
        files = {"model-1.safetensors": loaded, "draft.safetensors": head}
        for file, tensors in files.items():
            save_file(tensors, model / file)
        places = {name: file for file in files for name in files[file]}
        (model / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    exported = weights(run(more="--lr 0.01") / "model")
    assert exported.keys() == loaded.keys() | head.keys() and all(exported[name].equal(head[name]) for name in head)
    assert not exported["lm_head.weight"].equal(loaded["lm_head.weight"])


def test_weights_files_that_transformers_does_not_read_decide_nothing(model, run):
    save_file({"codes": torch.ones(3).to(torch.float8_e4m3fn)}, model / "model_fp8.safetensors")
    (model / "model-00001-of-00002.safetensors").write_bytes(b"half")
    stale = {"weight_map": {"old": "model-00001-of-00002.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert weights(run() / "model").keys() == weights(model).keys()


def test_a_tied_heads_stored_twin_is_not_exported_untrained(tiny, run, tmp_path):
    model = shutil.copytree(tiny("qwen", tied=True), tmp_path / "tied")
    stored = {name: tensor.clone() for name, tensor in weights(model).items()}
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, model / "model.safetensors")
    assert weights(run(more="--lr 0.01", model=model) / "model").keys() == stored.keys()


def test_a_run_resumes_where_its_model_and_its_reward_have_moved_unchanged(model, run, tmp_path):
    def go_on(folder, steps, function="pay"):
        more = f"--method grpo --group-size 2 --lora-rank 2 --steps {steps} --reward {folder}/pay.py:{function}"
        return run(more=more, model=folder / "base", out=folder / "run")

    here, there = model.parent, tmp_path / "there"
    (here / "pay.py").write_text("def pay(text, row):\n    return {'reward': len(text)}\nother = pay\n")
    go_on(here, 1)
    here.rename(there)
    assert len(history(go_on(there, 2))) == 2
    ask.main([f"--model={there}/run/checkpoints/step-2", "--prompt=?"])

    there.rename(here)
    with pytest.raises(SystemExit, match="--reward was"):
        go_on(here, 3, "other")
    for file, message in (("pay.py", "--reward was"), ("base/chat_template.jinja", "chat_template.jinja of")):
        (here / file).write_text((here / file).read_text() + "\n")
        with pytest.raises(SystemExit, match=message):
            go_on(here, 3)


def test_a_taught_reply_that_overruns_the_context_is_named(model, run):
    edit_json(model / "config.json", lambda config: config["text_config"].update(max_position_embeddings=512))
    with pytest.raises(SystemExit, match=r"(?s)1 row.*context of 512.*rows.jsonl:2: \d+ tokens, and \d{4} for"):
        run(("What?", "circle"), ("Transcribe it.", " ".join(f"line {number}" for number in range(200))))


@pytest.mark.parametrize("row", [("<move_255>?", "No"), ("What next?", "<move_255>")])
def test_a_token_without_an_embedding_is_refused_only_where_it_is_used(model, run, row):
    with_tokenizer(model, lambda tokenizer: tokenizer.add_tokens([f"<move_{number}>" for number in range(256)]))
    with pytest.raises(SystemExit, match="rows.jsonl:2: .*'<move_255>'.*resize_token_embeddings"):
        run(("?", "No"), row)
    with pytest.raises(SystemExit, match="no embedding"):
        ask.main([f"--model={model}", "--prompt=<move_255>"])
    assert len(history(run())) == 1
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", "<move_254>"))
    with pytest.raises(SystemExit, match="'<move_254>', and the model has no embedding"):
        ask.main([f"--model={model}", "--prompt=?"])


def test_adapters_are_refused_for_new_tokens_that_they_cannot_learn_to_write(model, run, tmp_path, capsys):
    written, read = [("Blue?", "<calm>")], [("<calm>?", "Yes"), ("<angry>?", "No")]
    first = len(with_tokenizer(model, lambda tokenizer: tokenizer.add_tokens(["<calm>", "<angry>"])).tokenizer) - 2
    run(*written, *read, more="--lora-rank 2", out=tmp_path / "distinct")
    assert "embedding" not in capsys.readouterr().out
    stored = {name: tensor.clone() for name, tensor in weights(model).items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):  # as resize_token_embeddings() draws them
        stored[name][first:] = stored[name].mean(0) + 1e-5 * stored[name][first:]
    save_file(stored, model / "model.safetensors")
    with pytest.raises(SystemExit, match="cannot learn to write '<calm>'.*output head"):
        run(*written, more="--lora-rank 2")
    assert len(history(run(*written))) == 1
    run(*read, more="--lora-rank 2", out=tmp_path / "read")
    assert "cannot tell '<angry>' from another" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_codes_that_the_config_does_not_announce_are_never_taken_for_weights(model, run, dtype):
    stored = {name: tensor.clone() for name, tensor in weights(model).items()}
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(stored | {name: stored[name].to(dtype), f"{name}_scale": torch.ones(1)}, model / "model.safetensors")
    for start in (run, lambda: ask.main([f"--model={model}", "--prompt=?"])):
        with pytest.raises(SystemExit, match=f"is quantized, for it stores {name} as {dtype}"):
            start()


@pytest.mark.parametrize(("patch", "merge", "side"), [(16, 2, 64), (16, 2, 20), (32, 3, 90)])
def test_no_image_is_a_single_token_for_mistral_3(run, tmp_path, monkeypatch, patch, merge, side):
    monkeypatch.setitem(other_families.FAMILIES, "large patches", lambda: other_families.mistral3(patch, merge))
    folder = other_families.save(tmp_path / "mistral", "large patches")
    assert history(run(model=folder, side=side))[0]["grad_norm"] > 0
