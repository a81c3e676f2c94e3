"""The gated MLP."""

from flax import nnx
from jaxtyping import Array, Float

from jaxspec.models.layers.linear import Linear
from jaxspec.models.ops.interface import Norm, Rows
from jaxspec.models.weights import Weights


class GatedMlp(nnx.Module):
    def __init__(self, weights: Weights, width: int, inner: int) -> None:
        bias, sizes = weights.has("up_proj.bias"), {"gate_proj": inner, "up_proj": inner}
        self.up = Linear.named(weights, width, sizes, bias, activation="swiglu", label="mlp up")
        self.down = Linear.named(weights, inner, {"down_proj": width}, bias, label="mlp down")

    def __call__(
        self, x: Float[Array, "rows width"], rows: Rows, norm: Norm, residual: bool = True
    ) -> Float[Array, "rows width"]:
        """mlp(norm(x)), plus x where `residual`."""
        return self.down(self.up(x, rows, norm), rows, residual=x if residual else None)
