"""Turns a prompt and its options into answers that are ready to run. Nothing here touches an engine's state."""

import dataclasses
import functools
import itertools
import math
import numbers
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxspec.drafters.ngram import REFERENCE_TOKENS
from jaxspec.engine.answer import Answer
from jaxspec.engine.image_rows import ImageRows
from jaxspec.engine.loading.drafters import DraftSource
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.options import MAX_DRAFT_TOKENS, Request, bad_value
from jaxspec.engine.prompt import Prompt, digest
from jaxspec.engine.reasoning_budget import ReasoningBudget
from jaxspec.engine.results import Result
from jaxspec.engine.sizing import Sizer
from jaxspec.errors import INVALID_VALUE, ContextLengthError, InputError, named, notices
from jaxspec.ops.sampler_settings import MAX_BIASES, MAX_SUPPRESSED, sampler_row
from jaxspec.text.grammars.guide import new_guide
from jaxspec.text.images import MARK, has_images, image_part, marked
from jaxspec.text.messages import bad_prompt
from jaxspec.text.replies.lines import LineStream
from jaxspec.text.replies.stream import TextStream
from jaxspec.text.templates.formats import ChatFormat
from jaxspec.text.tokens import infill
from jaxspec.text.tokens.tokenizer import Spell, Tokenizer

PromptInput = str | Sequence[Mapping[str, Any]] | Sequence[int]

_DRY_BREAKERS = ("\n", ":", '"', "*")
_PREDICTION_SLACK, _CHARACTERS_A_TOKEN = 256, 6


def _without_images(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    return encode(re.sub(f"{MARK}[0-9a-f]{{64}}{MARK}", "", text))


class Encoded(NamedTuple):
    ids: Sequence[int]
    format: ChatFormat | None
    prompt: PromptInput  # With marks in place of images.
    images: ImageRows | None = None


def _salt(request: Request) -> str | bytes:
    return (request.cache_salt or "") if request.cache_prompt else secrets.token_bytes()


def encode_with_images(
    model: OpenedModel, prompt: PromptInput, request: Request, context: int | None = None
) -> Encoded:
    if not (request.images or has_images(prompt)):
        return Encoded(*encode_prompt(model.tokenizer, prompt, request, context), prompt)
    from jaxspec.engine.loading.vision import open_vision

    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt) or [None]
    if request.raw or not isinstance(last, Mapping):
        raise bad_prompt(f"Images need a chat. Give text or messages, without {named('raw')}.")
    if request.images:
        parts = (
            last["content"]
            if isinstance(last.get("content"), list)
            else [{"type": "text", "text": last.get("content")}]
        )
        last = {**last, "content": [*map(image_part, request.images), *parts]}
    vision, rows = open_vision(model, request.is_local), list[ImageRows]()
    chat, images = marked([*earlier, last], request.is_local, vision.trims_texts)

    def spell(text: str, encode: Callable[[str], list[int]]) -> list[int]:
        ids, placed = vision.spell(text, images, _salt(request), encode)
        rows.append(placed)
        return ids

    return Encoded(*encode_prompt(model.tokenizer, chat, request, context, spell), chat, rows[0])


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: PromptInput,
    request: Request,
    context: int | None = None,
    spell: Spell = _without_images,
) -> tuple[Sequence[int], ChatFormat | None]:
    """The prompt's ids, and the format of the output; none where the chat template was not used.

    A text that is far longer than `context` tokens is refused before all of it is tokenised.
    """
    request = _settled(prompt, request)
    if request.suffix is not None:
        if not isinstance(prompt, str):
            raise InputError(f"{named('suffix')} needs a prompt that is text. Give it so.", "suffix", INVALID_VALUE)
        return infill.prompt_ids(tokenizer, prompt, request.suffix, request.other_files, context), None
    system, raw, reasoning, tools = request.system, request.raw, request.reasoning, request.constraint.tools
    if not isinstance(prompt, str | list | tuple | np.ndarray) or not len(prompt):
        raise InputError(
            "The prompt is empty, or of an unknown kind. Give text, a list of messages or a list of token ids.",
            "prompt",
            INVALID_VALUE,
        )
    is_ids = isinstance(prompt[0], numbers.Integral)
    if reasoning and (raw or is_ids):
        raise InputError(
            f"{named('reasoning')} acts through the chat template, which {named('raw')} and token ids skip. "
            "Leave it out.",
            "reasoning",
            INVALID_VALUE,
        )
    if is_ids:
        return prompt, None  # type: ignore[return-value]
    messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not raw:
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        variables, continues = request.template_variables, request.continue_final_message
        return tokenizer.chat_prompt(messages, tools, reasoning, variables, continues, context, spell)
    text = messages[0].get("content") if isinstance(messages[0], Mapping) else None
    if len(messages) > 1 or system is not None or not isinstance(text, str):
        raise InputError(
            f"{named('raw')} continues one text, with no roles. "
            f"Leave out {named('raw')}, or give plain text and no {named('system')}.",
            "raw",
            INVALID_VALUE,
        )
    return tokenizer.encode(text, context=context), None


def _settled(prompt: PromptInput, request: Request) -> Request:
    messages = [each for each in prompt if isinstance(each, Mapping)] if isinstance(prompt, list | tuple) else []
    if request.tool_choice == "none" and any(each.get("role") == "tool" for each in messages):
        # The tools stay in the prompt, whose cached prefix has them. A grammar forbids their calls.
        request = dataclasses.replace(request, tool_choice={"allowed_tools": {"mode": "auto", "tools": []}})
    is_chat = not request.raw and (messages or isinstance(prompt, str))
    if request.reasoning_budget == 0 and request.reasoning is None and is_chat:
        request = dataclasses.replace(request, reasoning="off")
    return request


def known_start(tokenizer: Tokenizer, chat: Sequence[Mapping[str, Any]], request: Request, context: int) -> list[int]:
    """The tokens that the next prompt is sure to start with. A last message of the user's may yet grow."""
    last = chat[-1] if chat else {}

    def continued(text: str) -> Sequence[int]:
        if last.get("role") == "user":
            return encode_prompt(
                tokenizer, [*chat[:-1], {**last, "content": last["content"] + text}], request, context
            )[0]
        added = [{"role": "tool" if last.get("tool_calls") else "user", "content": text}]
        return encode_prompt(tokenizer, [*chat, *added], request, context)[0]

    try:
        request = dataclasses.replace(request, continue_final_message=None)
        first, second = continued("A"), continued("1")
    except InputError:  # The real request will say why.
        return []
    return list(first[: Prompt.of(first).shared_with(Prompt.of(second))])


def reading_ahead(
    model: OpenedModel, sizer: Sizer, chat: Sequence[Mapping[str, Any]], request: Request
) -> Answer | None:
    """An answer that only reads the known start of the next prompt."""
    ids = (
        known_start(model.tokenizer, chat, request, sizer.max_context)
        if request.cache_prompt and not request.images
        else []
    )
    if not 0 < len(ids) < sizer.max_context:
        return None
    [answer] = prepare_answers(model, [], sizer, ids, Request(max_tokens=1, seed=0, cache_salt=request.cache_salt), 1)
    answer.is_user_turn = not (chat and chat[-1].get("tool_calls"))
    return answer


def checked_ids(token_ids: Sequence[int], vocabulary_size: int) -> list[int]:
    try:
        ids = np.asarray(token_ids)
    except ValueError:  # Lists within the list.
        ids = np.empty(0)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary_size:
        raise InputError(
            f"Token ids must be a list of at least one whole number, each from 0 to {vocabulary_size - 1:,}.",
            "prompt",
            INVALID_VALUE,
        )
    return ids.tolist()


def prepare_answers(
    model: OpenedModel, drafts: Sequence[DraftSource], sizer: Sizer, prompt: PromptInput, request: Request, count: int
) -> list[Answer]:
    """`count` independent answers to one prompt: tokenised, checked, and with their grammars built."""
    tokenizer, vocabulary_size, request = model.tokenizer, model.target.vocabulary_size, _settled(prompt, request)
    values = request.sampler(model.source.checkpoint.sampling_defaults, vocabulary_size, MAX_BIASES)
    values["logit_bias"] = {**values["logit_bias"], **_suppression(model)}
    if request.dry_multiplier:
        stated = request.dry_sequence_breakers
        values["dry_breakers"] = _breaker_ids(tokenizer, _DRY_BREAKERS if stated is None else tuple(stated))
    try:
        encoded, format, prompt, images = encode_with_images(model, prompt, request, sizer.max_context)
    except ContextLengthError as error:  # The tokenizer does not know whether a larger --context could help.
        raise sizer.refusal(error.prompt_tokens, 1, error.is_lower_bound) from None
    ids = checked_ids(encoded, vocabulary_size)
    sizer.require_room(len(ids), 0 if request.max_tokens == 0 else 1)
    seed = _random_seed(model) if request.seed is None else int(request.seed)
    guide = new_guide(tokenizer, vocabulary_size, ids, format, request.constraint)
    own_prompts = [_own_prompt(draft.tokenizer, prompt, request) if draft.tokenizer else None for draft in drafts]
    prediction = _prediction(tokenizer, drafts, request, sizer.max_context - len(ids), vocabulary_size)
    hashed = new_prompt(model, ids, _salt(request), images)
    limits = MAX_DRAFT_TOKENS, request.max_draft_tokens, model.options.max_draft_tokens
    chat: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    shared_start = _shared_start(model, sizer, chat, request, hashed) if format else 0

    stops = [request.stop] if isinstance(request.stop, str) else [*(request.stop or ())]
    stops += [] if request.suffix is None else infill.endings(tokenizer)

    def next_turn(result: Result) -> Answer | None:
        return reading_ahead(model, sizer, [*chat, result.as_message()], request)

    def new_answer(choice: int) -> Answer:
        tools, budget = request.constraint.callable_tools, None
        stream = TextStream(tokenizer, ids, stops, format, tools, guide is not None)
        if not format and (request.n_indent or request.t_max_predict_ms):
            stream = LineStream(tokenizer, ids, stops, request.n_indent or 0, request.t_max_predict_ms or 0)
        if format and request.reasoning_budget not in (None, -1):
            budget = ReasoningBudget(request.reasoning_budget or 0, stream, tokenizer, format, may_call=bool(tools))
        return Answer(
            prompt=hashed,
            max_tokens=request.max_tokens,
            sampler=sampler_row(**values, seed=seed, choice=choice, answer_start=len(ids)),
            temperature=values["temperature"],
            stop_ids=() if request.ignore_eos and not guide else tokenizer.stop_ids,
            max_drafts=min(limit for limit in limits if limit is not None),
            stream=stream,
            guide=guide and guide.copy(),
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            is_user_turn=format is not None and chat[-1].get("role") == "user",
            own_prompts=own_prompts,
            drafters=[draft.name for draft in drafts],
            prediction=prediction,
            is_kept=request.cache_prompt,
            is_remembered=request.cache_prompt,
            shared_start=shared_start,
            images=images,
            budget=budget,
            next_turn=next_turn
            if format and not images and count == 1 and chat[-1].get("role") != "assistant"
            else None,
        )

    return list(map(new_answer, range(count)))


def _shared_start(model: OpenedModel, sizer: Sizer, chat: list[Any], request: Request, prompt: Prompt) -> int:
    """The tokens before the first question, which other chats will share. Only a cache that cannot rewind needs it."""
    system = list(itertools.takewhile(lambda message: message.get("role") in ("system", "developer"), chat))
    if model.target.can_rewind or not (system or request.system or request.tools):
        return 0
    return prompt.shared_with(Prompt.of(known_start(model.tokenizer, system, request, sizer.max_context), prompt.root))


def new_prompt(
    model: OpenedModel, ids: Sequence[int], salt: str | bytes = "", images: ImageRows | None = None
) -> Prompt:
    marks = {at: tile.key for at, tile in images.tiles.items()} if images else {}
    return Prompt.of(ids, digest(model.identity, salt), marks)


def _own_prompt(drafter: Tokenizer, prompt: PromptInput, request: Request) -> Sequence[int] | None:
    """A chat in the drafter's own template. None where the drafter is to read the target's tokens instead."""
    is_chat = not request.raw and request.suffix is None and isinstance(prompt[0], str | Mapping)
    if not (is_chat and drafter.has_chat_template):
        return None
    try:
        return encode_prompt(drafter, prompt, dataclasses.replace(request, reasoning=None))[0]
    except InputError:  # Its template refuses what the target's took.
        return None


def _prediction(
    tokenizer: Tokenizer, drafts: Sequence[DraftSource], request: Request, room: int, vocabulary_size: int
) -> list[int]:
    """Only as much of it is tokenised as the answer could use, if that left out every other token."""
    if not request.prediction:
        return []
    if not any(draft.name == "ngram" for draft in drafts):
        _say_that_predictions_are_unused()
        return []
    wanted = min(2 * min(request.max_tokens or room, room) + _PREDICTION_SLACK, REFERENCE_TOKENS)
    text = request.prediction[: _CHARACTERS_A_TOKEN * wanted].encode(errors="replace").decode()
    return [id for id in tokenizer.encode(text, add_special_tokens=False)[:wanted] if id < vocabulary_size]


@functools.cache
def _say_that_predictions_are_unused() -> None:
    notices.warning(f"A prediction is used by lookup, which is off. Add {named('draft', 'ngram')}.")


@functools.lru_cache(maxsize=8)
def _breaker_ids(tokenizer: Tokenizer, texts: tuple[str, ...]) -> list[int]:
    """The tokens that hold one of the texts."""
    spellings, ids = list(map(tokenizer.token_bytes, range(tokenizer.size))), set()
    for text in filter(None, () if texts == ("none",) else texts):
        data = text.replace("\\n", "\n").encode(errors="replace")
        if not (holders := [id for id, spelling in enumerate(spellings) if data in spelling]) and len(data) > 1:
            raise bad_value("dry_sequence_breakers", text, "No one token holds that. Give a part of it.")
        ids.update(holders)
    return sorted(ids)


def _suppression(model: OpenedModel) -> dict[int, float]:
    checkpoint = model.source.checkpoint
    biases = {token: -math.inf for token in checkpoint.suppressed_tokens if token < model.target.vocabulary_size}
    if len(biases) > MAX_SUPPRESSED:
        raise InputError(
            f"{checkpoint.name} suppresses {len(biases):,} tokens, and the limit is {MAX_SUPPRESSED}. "
            "Shorten its suppress_tokens.",
            "model",
        )
    return biases


def _random_seed(model: OpenedModel) -> int:
    return int.from_bytes(model.placement.agreed(np.frombuffer(secrets.token_bytes(8), np.uint32)).tobytes())
