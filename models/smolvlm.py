"""The text model of SmolVLM and Idefics3: a Llama, under a prefix of its own."""

from typing import ClassVar

from jaxspec.models.llama import Llama, LlamaConfig


class SmolVlmConfig(LlamaConfig):
    ignored: ClassVar = (*LlamaConfig.ignored, "scale_factor")  # The encoder's.


class SmolVlm(Llama):
    config_type = SmolVlmConfig
    published_names: ClassVar = {"model.": "model.text_model."}
    skipped_tensors = ("model.vision_model.", "model.connector.")
