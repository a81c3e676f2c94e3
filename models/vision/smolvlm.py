"""SmolVLM's encoder: SigLIP on each square of the enlarged image, and on the whole of it."""

from typing import ClassVar

from jaxspec.models.layers.base import Rngs, Stream
from jaxspec.models.layers.linear import Linear
from jaxspec.models.vision.encoder import SIGLIP_NAMES, Cut, Encoder, Parts, Size, VisionConfig
from jaxspec.ops.interface import Rows

_FENCE = "<fake_token_around_image>"


class SmolVlmEncoder(Encoder):
    projector_type, placeholder, resampling, dropped_before = "idefics3", "<image>", "LANCZOS", "(?<=User:) "
    published_names: ClassVar = {**SIGLIP_NAMES, r"^.*modality_projection\.proj": "mm.model.fc"}

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.mm = Parts(model=Parts(fc=Linear(config.hidden_size * config.merge**2, config.text_width, rngs=rngs)))

    def project(self, x: Stream, rows: Rows, tokens: Rows) -> Stream:
        return self.mm.model.fc(self.v.post_ln(x, rows).reshape(tokens.size, -1), tokens)

    def layout(self, size: Size) -> list[str | Cut]:
        side, is_wide = self.config.image_size, size[0] >= size[1]

        def fitted(longest: int, shape: Size, multiple: int) -> Size:
            ratio = shape[0] / shape[1]
            other = max(-(-int(longest / ratio if is_wide else longest * ratio) // multiple) * multiple, 1)
            return (longest, other) if is_wide else (other, longest)

        enlarged = fitted(self.config.longest_edge or 4 * side, size, 2)
        width, height = (max(each, side) for each in fitted(-(-max(enlarged) // side) * side, enlarged, side))
        sizes, parts = (enlarged, (width, height)), list[str | Cut]()
        for top in range(0, height, side) if max(width, height) > side else ():
            for left in range(0, width, side):
                label = f"{_FENCE}<row_{top // side + 1}_col_{left // side + 1}>"
                parts += [label, Cut(sizes, (left, top, left + side, top + side))]
            parts.append("\n")
        return [*parts, "\n" * bool(parts) + f"{_FENCE}<global-img>", Cut.whole(*sizes, (side, side)), _FENCE]
