"""Small random models with image encoders, and what transformers makes of a chat with images."""

import base64
import io
import json

import numpy as np
import PIL.Image
from PIL import ImageDraw

from jaxspec.engine import answer
from tests.support.families import write_family
from tests.support.heads import write_eagle3

_SIGLIP = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"patch_size": 4, "image_size": 32, "hidden_act": "gelu_pytorch_tanh"}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
_GEMMA4 = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 2,
}
_GEMMA4 |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 200}
_GRID = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
_GEMMA4_NAMES = ["<|image|>", "<|image>", "<image|>"]
# By name: the model's type, its text model with changes, its encoder, and its tokens with the placeholder first.
KINDS = {
    "smolvlm": ("idefics3", "llama", {}, _SIGLIP, ["<image>", "<fake_token_around_image>"]),
    "qwen": (
        *("qwen3_5", "qwen3_5_text", {"rope_parameters": _GRID}),
        _QWEN | {"out_hidden_size": 72, "num_position_embeddings": 25},
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    ),
    "gemma3": (
        *("gemma3", "gemma3_text", {"final_logit_softcapping": None}, _SIGLIP | {"vision_use_head": False}),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    ),
    "gemma4-E": ("gemma4", "gemma4_text", {}, _GEMMA4 | {"use_clipped_linears": True}, _GEMMA4_NAMES),
    "gemma4": (
        *("gemma4", "gemma4_text", {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}),
        *(_GEMMA4 | {"standardize": True}, _GEMMA4_NAMES),
    ),
}


def picture(width, height, seed=0):
    """Something like a screenshot: a title, and lines of text between coloured boxes."""
    random, image = np.random.default_rng(seed), PIL.Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(image)
    for top in range(0, height, max(height // 6, 8)):
        left = int(random.integers(width // 2))
        pen.rectangle((left, top, left + width // 3, top + height // 8), tuple(random.integers(256, size=3).tolist()))
        pen.text((8, top), f"Invoice {random.integers(9999)}", "black", font_size=max(height // 14, 8))
    return image


def url_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def write_vision_model(folder, kind):
    import tokenizers
    import torch
    import transformers

    from tests.support.checkpoints import write_checkpoint

    model_type, family, changes, vision, names = KINDS[kind]
    write_checkpoint(folder) if family == "llama" else write_family(folder, family, **changes)
    write_eagle3(folder / "head", folder, [0, 1, 1])
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    described = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    for old, new in zip(sorted(vocabulary, key=vocabulary.get)[::-1], names, strict=False):
        vocabulary[new] = vocabulary.pop(old)
    described["model"]["merges"] = described["model"]["merges"][: -len(names)]
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    backend.add_special_tokens(names)
    backend.save(str(folder / "tokenizer.json"))

    own = {"idefics3": {"scale_factor": 2}, "gemma3": {"mm_tokens_per_image": 16}}.get(model_type, {})
    own |= {"image_token_index" if kind == "gemma3" else "image_token_id": vocabulary[names[0]]}
    text.config.pad_token_id = 0
    settings = {"text_config": text.config.to_dict(), "tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(model_type, vision_config=vision, **settings, **own)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    random = np.random.default_rng(0)

    def lively(name, values):
        if not any(part in name for part in ("vision", "visual", "connector", "projector")):
            return values
        if name.endswith(("_min", "_max")):
            return np.full(values.shape, 2 if name.endswith("max") else -2, np.float32)
        noise = random.standard_normal(values.shape, np.float32)
        if values.ndim == 1:
            return noise / 5 + (name.endswith(("weight", "scale")) and "soft_emb" not in name) * (
                0.4 if "q_norm" in name else 1
            )
        return noise / np.float32(np.sqrt(values[0].size if "position" not in name else 4))

    weights = {name: np.asarray(lively(name, each.numpy()), np.float32) for name, each in model.state_dict().items()}
    model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    model.save_pretrained(folder)
    sizes = {"smolvlm": {"longest_edge": 64}, "qwen": {"shortest_edge": 1024, "longest_edge": 4096}}
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": sizes.get(kind, {})}))
    return folder


def transformers_image_logits(folder, kind, ids, images):
    import torch
    import transformers as t

    half = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = {
        "smolvlm": lambda: t.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        "qwen": lambda: t.Qwen2VLImageProcessorPil(min_pixels=1024, max_pixels=4096, patch_size=4, **half),
        "gemma3": lambda: t.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
    }.get(kind, lambda: t.Gemma4ImageProcessorPil(patch_size=2))()
    inputs = dict(processor([images] if kind == "smolvlm" else images, return_tensors="pt"))
    for unread in ("num_soft_tokens_per_image", "num_crops"):
        inputs.pop(unread, None)
    model, ids = (
        t.AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager"),
        torch.tensor([ids]),
    )
    if kind != "smolvlm":
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (
            ids == model.config.image_token_id
        ).long()
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].float().numpy()


def answer_with_logits(engine, monkeypatch, chat, **options):
    """The prompt's ids, the result, and the logits before each token of the answer."""
    from jaxspec.engine.options import Request

    logits = []
    monkeypatch.setattr(answer, "_logprobs", lambda row, *_: logits.append(row.copy()) or [])
    [prepared] = engine.prepare(chat, Request(temperature=0, logprobs=0, **options))
    *_, last = engine.run([prepared])
    return prepared.prompt.ids, last.result, np.stack(logits)
