"""The families that jaxspec knows. Only the one in use is imported."""

import importlib

from jaxspec.models.target import Target

# Each family's class, with config.json's `model_type` and a GGUF's `general.architecture` for it.
FAMILIES = {
    "gemma3.Gemma3": ("gemma3", "gemma3_text"),
    "gemma4.Gemma4": ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    "glm4_moe.Glm4Moe": ("glm4_moe", "glm4moe"),
    "glm4_moe_lite.Glm4MoeLite": ("glm4_moe_lite", "deepseek2"),
    "gpt2.GPT2": ("gpt2",),
    "gpt_oss.GptOss": ("gpt_oss", "gpt-oss"),
    "granite.Granite": ("granite",),
    "granite.GraniteMoe": ("granitemoe",),
    "lfm2.Lfm2": ("lfm2",),
    "lfm2.Lfm2Moe": ("lfm2_moe", "lfm2moe"),
    "llama.Llama": ("llama", "mistral", "idefics3", "smolvlm"),
    "minimax_m2.MiniMaxM2": ("minimax_m2", "minimax-m2"),
    "mistral3.Mistral3": ("mistral3", "ministral3"),
    "mixtral.Mixtral": ("mixtral",),
    "phi3.Phi3": ("phi3",),
    "qwen2.Qwen2": ("qwen2",),
    "qwen3.Qwen3": ("qwen3",),
    "qwen3.Qwen3Moe": ("qwen3_moe", "qwen3moe"),
    "qwen3_5.Qwen3_5": ("qwen3_5", "qwen3_5_text", "qwen35"),
    "qwen3_5.Qwen3_5Moe": ("qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe"),
    "qwen3_next.Qwen3Next": ("qwen3_next", "qwen3next"),
    "smollm3.SmolLM3": ("smollm3",),
}
ARCHITECTURES = {name: family for family, names in FAMILIES.items() for name in names}


def family_named(architecture: str) -> type[Target]:
    module, name = ARCHITECTURES[architecture].split(".")
    return getattr(importlib.import_module(f"jaxspec.models.{module}"), name)
