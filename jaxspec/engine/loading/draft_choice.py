"""What `--draft auto` and `--draft best` stand for, for one model."""

import dataclasses
from collections.abc import Iterator

from jaxspec.checkpoints import has_mtp
from jaxspec.checkpoints.heads.mtp import takes_mtp
from jaxspec.checkpoints.heads.published import published_heads, small_sibling
from jaxspec.checkpoints.sources import is_cached, is_hub_id, sibling_drafter
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.loading.trained_heads import trained_head
from jaxspec.errors import named, notices

GENERAL_DRAFTER, _GENERAL_PARAMETERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6
# This one wins a twentieth more tokens a round at 2.5 times the cost, which pays only beside 16 times as large a model.
_LARGER_DRAFTER, _LARGER_FROM = "HuggingFaceTB/SmolLM2-360M-Instruct", 16
# A drafter pays where a pass of the target reads so many bytes for each of the drafter's parameters. On an accelerator
# a small model's step is bound by its kernel launches, so the target must be far larger.
_BYTES_A_PARAMETER_ON_CPU, _BYTES_A_PARAMETER_ELSEWHERE = 4.5, 60


@dataclasses.dataclass(frozen=True)
class DraftChoice:
    model: OpenedModel

    @property
    def has_mtp(self) -> bool:
        return takes_mtp(self.model.target) and has_mtp(self.model.source.checkpoint)

    @property
    def general_drafters(self) -> dict[str, str]:
        """Those that pay, best first, with the sizes of their downloads."""
        known = (_LARGER_DRAFTER, "720 MB", _LARGER_FROM), (GENERAL_DRAFTER, "270 MB", 1)
        paying = {name: size for name, size, factor in known if self._is_worth(factor * _GENERAL_PARAMETERS)}
        return paying if self.model.tokenizer.reads_text else {}

    def automatic(self) -> Iterator[str]:
        """The drafters that `auto` may add to lookup, best first. It takes the first that opens."""
        yield from self.own_heads()
        yield from filter(is_cached, self._made_for_it())
        if heads := published_heads(self.model.source.checkpoint, self.model.target.dimensions):
            notices.info(
                f"A draft head is published for this model: %s. {named('draft', 'best')} fetches it.", heads[0]
            )
        if not (general := self.general_drafters):
            return
        if cached := list(filter(is_cached, general)):
            yield from cached
        elif is_hub_id(self.model.source.checkpoint.name):
            for name, size in general.items():
                notices.info(
                    f"Fetching %s ({size}) to draft for this model. {named('draft', 'ngram')} does without.", name
                )
                yield name
        elif not heads:
            size = next(iter(general.values()))
            notices.info(f"For faster answers add {named('draft', 'best')}, which fetches a drafter of {size} once.")

    def best(self) -> Iterator[str]:
        """The same for `best`, which fetches whatever it needs."""
        yield from self.own_heads()
        yield from self._made_for_it()
        yield from (general := self.general_drafters)
        if not general:
            notices.info("No known drafter would pay for this model, so lookup drafts alone. Try `jaxspec train`.")

    def own_heads(self) -> Iterator[str]:
        if winner := trained_head(self.model.source.checkpoint):
            yield str(winner)
        if self.has_mtp:
            yield "mtp"
        if sibling := sibling_drafter(self.model.source.checkpoint):
            yield sibling

    def _made_for_it(self) -> Iterator[str]:
        yield from published_heads(self.model.source.checkpoint, self.model.target.dimensions)[:1]
        sibling = small_sibling(self.model.source.checkpoint, self.model.target.dimensions)
        if sibling and self.model.tokenizer.reads_text and self._is_worth(sibling["parameters"]):
            yield sibling["model"]

    def _is_worth(self, parameters: float) -> bool:
        each = _BYTES_A_PARAMETER_ON_CPU if self.model.target.ops.is_memory_bound else _BYTES_A_PARAMETER_ELSEWHERE
        return self.model.target.bytes_a_pass >= each * parameters
