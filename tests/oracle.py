"""The plain, slow way: stock transformers, one unpadded sequence at a time. Ours must give the same numbers."""

import numpy as np
import torch
import transformers
from PIL import Image

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.allow_tf32 = False  # the tolerances are fp32's


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def stock_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).to(DEVICE).eval()


def stock_inputs(processor, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    images = [image if isinstance(image, Image.Image) else Image.open(image).convert("RGB") for image in images]
    return processor(text=[text], images=[images] if images else None, return_tensors="pt").to(DEVICE)


def stock_logits(model, processor, parts, tokens):
    """After the prompt, and after each of the tokens."""
    inputs, tokens = dict(stock_inputs(processor, parts)), torch.tensor([tokens], dtype=torch.long, device=DEVICE)
    for key in inputs:
        if key in ("input_ids", "attention_mask") or key.endswith("token_type_ids"):
            more = {"input_ids": tokens, "attention_mask": tokens * 0 + 1}.get(key, tokens * 0)
            inputs[key] = torch.cat([inputs[key], more], 1)
    return model(**inputs, use_cache=False).logits[0, -tokens.shape[1] - 1 :]


def stock_logp(model, processor, parts, tokens, temperature=1.0):
    logits = stock_logits(model, processor, parts, tokens[:-1])
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def stock_generate(model, processor, parts, limit):
    inputs = stock_inputs(processor, parts)
    output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, repetition_penalty=1.0)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


@torch.no_grad()
def stock_samples(model, processor, parts, limit, stops, group_size=1, seed=None, temperature=1.0):
    """Each completion's tokens and log-probs, by a whole forward pass a token, with rollout.py's random numbers."""
    uniform = torch.rand(limit, group_size, generator=torch.Generator().manual_seed(seed or 0))
    group = []
    for member in range(group_size):
        tokens, logps = [], []
        while len(tokens) < limit and not set(tokens) & stops:
            logp = (stock_logits(model, processor, parts, tokens)[-1] / temperature).log_softmax(-1).cpu()
            below = logp.exp().cumsum(0) <= uniform[len(tokens), member]
            tokens.append(int(logp.argmax() if seed is None else below.sum()))
            logps.append(logp[tokens[-1]].item())
        group.append((tokens, logps))
    return group


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    scale = max(gradient.abs().max() for gradient in theirs.values())
    assert scale > 0
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).abs().max() <= tolerance * max(gradient.abs().max(), scale / 100), name
