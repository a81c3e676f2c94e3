"""Mixtral: Llama with a mixture of experts. A GGUF of it has the architecture `llama`."""

from typing import ClassVar

from jaxspec.models.layers.mixture import Mixture, mixture_names, read_experts, read_router, read_routing
from jaxspec.models.llama import Llama
from jaxspec.models.settings import Settings
from jaxspec.models.weights import Weights


def mixture_module(weights: Weights) -> Weights:
    """Published files use the first name. transformers 5 may write the second."""
    return weights.under("block_sparse_moe" if weights.has("block_sparse_moe.gate.weight") else "mlp")


class Mixtral(Llama):
    gguf_names: ClassVar = {**Llama.gguf_names, **mixture_names("block_sparse_moe"), **mixture_names("mlp")}
    defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def read_mlp(self, settings: Settings, weights: Weights, layer: int) -> Mixture:
        weights, routing = mixture_module(weights), read_routing(settings)
        router = read_router(weights, weights.stored("gate.weight", routing.experts, self.width))
        experts = read_experts(
            weights.under("experts"), routing.experts, self.width, settings.size("intermediate_size")
        )
        return Mixture(weights, routing, router, experts)
