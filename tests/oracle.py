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
    return processor(text=[text], images=[images] if images else None, return_tensors="pt").to(DEVICE)


def stock_logp(model, processor, parts, tokens, temperature=1.0):
    inputs, tokens = dict(stock_inputs(processor, parts)), torch.tensor([tokens], device=DEVICE)
    for key, more in (("input_ids", tokens), ("attention_mask", tokens * 0 + 1), ("mm_token_type_ids", tokens * 0)):
        if key in inputs:
            inputs[key] = torch.cat([inputs[key], more], 1)
    logits = model(**inputs, use_cache=False).logits[0, -tokens.shape[1] - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens.T)[:, 0]


def stock_generate(model, processor, parts, limit):
    inputs = stock_inputs(processor, parts)
    output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, repetition_penalty=1.0)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    scale = max(gradient.abs().max() for gradient in theirs.values())
    assert scale > 0
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).abs().max() <= tolerance * max(gradient.abs().max(), scale / 100), name
