"""`jaxspec.train_head`: every check first, then the stages in turn."""

import contextlib
import dataclasses
import gc
import hashlib
import json
import os
import shlex
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxspec.checkpoints import fingerprint
from jaxspec.checkpoints.heads.common import HeadFiles
from jaxspec.engine.loading.devices import all_devices, require_count
from jaxspec.engine.loading.drafters import DraftOpener, Drafts
from jaxspec.engine.loading.model import OpenedModel, open_target
from jaxspec.engine.loading.trained_heads import forget_head, last_head, remember_head
from jaxspec.engine.options import ModelOptions
from jaxspec.engine.programs.placement import Placement
from jaxspec.errors import InputError, named, notices, restoring_interrupts
from jaxspec.models.modules import weight_bytes
from jaxspec.models.target import Dimensions
from jaxspec.training import dspark, eagle3, export
from jaxspec.training.batches import Data, require_enough
from jaxspec.training.capture import DESCRIPTION, Capture
from jaxspec.training.capturing import fill_capture
from jaxspec.training.distillation import SmallModel
from jaxspec.training.evaluation import Trained, try_head
from jaxspec.training.fitting import Fitter
from jaxspec.training.generation import SampleGenerator
from jaxspec.training.options import Location, TrainingOptions
from jaxspec.training.run_folder import RunFolder, follow_run, open_run, require_usable, stored_record
from jaxspec.training.samples import GivenSamples, InventedSamples, open_samples
from jaxspec.training.targets import checked_taps, new_capture, require_same_model, usual_taps, usually_captured
from jaxspec.training.task import batch_tokens, head_task
from jaxspec.training.verifier import checked_verifier

__all__ = ["Trained", "train_head"]

_CAPTURING_SHARES = {"eagle3": 0.45, "dspark": 0.45, "model": 0.7}  # A pretrained model needs few passes over its data.
_TRIAL_SHARE, _LONGEST_TRIAL_S = 0.08, 300
_EPOCHS = 3  # With --steps, so much is captured that it is seen this often.
_WEIGHTS_SHARE = 0.8  # Of a device's free memory. The rest is for the slots.


@restoring_interrupts()
def train_head(
    model: Location | None, out: Location, *, draft: Drafts = None, started: float | None = None, **keywords: Any
) -> Trained:
    """Fits a drafter for `model` in the folder `out`. The keyword arguments mirror the flags of docs/training.md."""
    started, folder = started or time.monotonic(), Path(os.path.abspath(os.path.expanduser(out)))
    own = {field.name for field in dataclasses.fields(TrainingOptions)}
    options = TrainingOptions(**{name: value for name, value in keywords.items() if name in own})
    model_options = ModelOptions(**{name: value for name, value in keywords.items() if name not in own})
    model_options = dataclasses.replace(model_options, disk_cache="off")  # No practice prompt comes again.
    if not model_options.process_id:
        require_usable(folder)
    devices = all_devices(model_options)
    require_count(model_options.devices or 1, devices)
    placement = Placement(model_options.devices or len(devices), devices[: model_options.devices])
    loaded = None if model is None else _on_fewest_devices(model, model_options, placement)
    begun = stored_record(folder)
    given = _given_captures(options, loaded, begun.get("capture_sizes", []))
    if loaded is None and not given:
        raise InputError(f"Training needs a model or its capture. Give {named('model')}, or {named('from_capture')}.")

    identity = given[0].target.get("fingerprint") if given else fingerprint(loaded.source.checkpoint)  # type: ignore[union-attr]
    dimensions = given[0].dimensions if given else loaded.target.dimensions  # type: ignore[union-attr]
    checked_verifier(options.verifier, dimensions)
    # A resumed run goes on from the head that was the last when it began.
    last = (begun.get("last_head") or _last_head(identity)) if options.init is True else None
    init = _open_init(options.kind, last or options.init or None, loaded, dimensions, model_options)  # type: ignore[arg-type]
    wanted = init.config.layer_ids if isinstance(init, HeadFiles) else model_options.draft_layers
    taps = _choose_taps(options, wanted, loaded, given)
    if loaded and not given:
        samples = open_samples(loaded.tokenizer, options, min(options.max_length, loaded.target.max_context))
        DraftOpener(loaded).open_all(draft)

    placement.agreed(0)  # Hosts must connect at about the same time, and later one may be long in capturing.
    opened = follow_run if jax.process_index() else open_run
    with opened(folder, options, _settings(options, identity, loaded, given, taps), started) as run:
        run.save(last_head=last, capture_sizes=[len(each.entries) for each in given])
        if loaded and not given and not run.is_captured:
            _capture(run, loaded, draft, taps if wanted else usually_captured(dimensions.depth), samples, placement)
            gc.collect()  # The weights are not needed again until the end.
        captures = given or [Capture(folder / "capture")]
        require_enough(captures, f"Run the same command with more {named('minutes')} or {named('samples')}.")
        run.require_same_data(sum(each.token_count for each in captures))
        run.save(captured=True)
        if options.capture_only:
            return Trained(folder, captures[0].token_count)
        return _fit_and_try(run, Data(captures, taps, run.least_held_out), init, loaded, placement)


def _open_init(
    kind: str, place: Location | None, loaded: OpenedModel | None, target: Dimensions, options: ModelOptions
) -> HeadFiles | SmallModel | None:
    if kind != "model":
        return eagle3.open_published(place, target, options.draft_layers)
    if loaded is None:
        raise InputError(
            f"{named('kind', 'model')} reads the captured texts, and so needs their model's tokenizer. "
            f"Give {named('model')}."
        )
    return SmallModel(place, loaded)


def _capture(
    run: RunFolder,
    model: OpenedModel,
    draft: Drafts,
    taps: tuple[int, ...],
    samples: InventedSamples | GivenSamples,
    placement: Placement,
) -> None:
    options, folder = run.options, run.folder / "capture"
    # Where a pass is padded, lookup's drafts cost nothing. On the native kernels the batch alone fills the CPU.
    draft = draft or (None if model.target.ops.skips_dead_rows else "ngram")
    begun = Capture(folder) if (folder / DESCRIPTION).exists() else None
    generator = SampleGenerator(model, draft, begun.taps if begun else taps, samples.context, options.seed)
    capture = begun or new_capture(folder, generator.model, taps, {"invented": not options.prompts})
    deadline = options.seconds and options.seconds * (0.98 if options.capture_only else _CAPTURING_SHARES[options.kind])
    fill_capture(run, capture, generator, samples, _sample_count(options, placement), deadline)


def _fit_head(run: RunFolder, data: Data, init: HeadFiles | None, placement: Placement, deadline: float | None) -> None:
    options, dtype = run.options, jnp.float32 if placement.device.platform == "cpu" else jnp.bfloat16
    start = (
        dspark.start(options, run.window, data, dtype)
        if options.kind == "dspark"
        else eagle3.start(options, run.window, data, dtype, init)
    )
    notices.info(
        "Fitting %.1f million weights to %s tokens, with a draft vocabulary of %s.",
        *(weight_bytes(start.student) / 4e6, f"{data.token_count:,}", f"{len(start.vocabulary.ids):,}"),
    )
    task, head = head_task(run, start, data, placement)
    weights = Fitter(run, task, placement).fit(deadline)
    if run.is_owner:
        export.write_head(run.folder, options, start, head(weights).tensors(data), data.capture)


def _fit_model(run: RunFolder, data: Data, model: SmallModel, placement: Placement, deadline: float | None) -> None:
    task, with_weights = model.task(run.options, data, placement)
    millions = sum(each.size for each in task.weights.values()) / 1e6
    notices.info("Fitting %.1f million weights to %s tokens.", millions, f"{data.token_count:,}")
    weights = Fitter(run, task, placement).fit(deadline)
    if run.is_owner:
        model.write(run.folder, with_weights(weights), data.capture.target.get("fingerprint"))


def _fit_and_try(
    run: RunFolder, data: Data, init: HeadFiles | SmallModel | None, loaded: OpenedModel | None, placement: Placement
) -> Trained:
    options, target, budget = run.options, data.capture.target, run.options.seconds
    deadline = budget - min(_TRIAL_SHARE * budget, _LONGEST_TRIAL_S) if budget and loaded else budget
    if isinstance(init, SmallModel):
        _fit_model(run, data, init, placement, deadline)
    else:
        _fit_head(run, data, init, placement, deadline)
    result = Trained(run.folder, data.token_count, run.metrics[-1]["acceptance"])
    if not run.is_owner:
        return result
    export.write_plot(run.folder, run.metrics)

    name = loaded.source.checkpoint.name if loaded else target.get("name")
    packing = ["--quantize", loaded.options.quantize] if loaded and loaded.source.quantize else []
    command = ["jaxspec", "generate", "--model", name, *packing, "--draft", "ngram", "--draft", str(run.folder)]
    result = dataclasses.replace(result, command=shlex.join(command))
    if loaded:
        forget_head(target.get("fingerprint"), run.folder)  # A run that is repeated must not meet its own head.
        result = dataclasses.replace(result, **try_head(run.folder, loaded, data, options))
    remember_head(target.get("fingerprint"), run.folder, result.wins)
    export.write_card(run.folder, options.kind, data, result.figures())
    return result


def _on_fewest_devices(model: Location, options: ModelOptions, placement: Placement) -> OpenedModel:
    """The head is fitted on every device. The target runs on the first host, and is sharded only if it must be."""
    options = dataclasses.replace(options, coordinator=None, processes=None, process_id=None)
    loaded = open_target(model, dataclasses.replace(options, devices=1))
    for count in range(2, sum(each.process_index == jax.process_index() for each in placement.devices) + 1):
        if loaded.store or loaded.weight_bytes <= _WEIGHTS_SHARE * loaded.free_bytes:
            break
        with contextlib.suppress(InputError):  # Not every count divides the model.
            loaded = open_target(model, dataclasses.replace(options, devices=count))
    return loaded


def _given_captures(options: TrainingOptions, loaded: OpenedModel | None, sizes: list[int]) -> list[Capture]:
    """A recording may have grown since the run began. The run goes on with the `sizes` that they had."""
    places = [Path(place).expanduser().resolve() for place in options.capture_folders]
    folders = dict.fromkeys(each / "capture" if (each / "capture").is_dir() else each for each in places)
    captures = list(map(Capture, folders))
    for capture in captures:
        if loaded:
            remedy = f"Give that one as {named('model')}, or make a capture from {loaded.source.checkpoint.name}."
            require_same_model(capture, loaded, remedy)
        elif capture.target.get("fingerprint") != captures[0].target.get("fingerprint"):
            raise InputError(
                f"The capture in {capture.folder} is from another model than that in {captures[0].folder}. "
                "Give captures of one model."
            )
    for capture, size in zip(captures, sizes, strict=False):
        del capture.entries[size:]
    if captures:
        require_enough(captures, "Record more, or add another capture.")
    return captures


def _last_head(identity: str) -> str:
    if (folder := last_head(identity)) is None:
        raise InputError(
            f"No head has been trained for this model here. Name one after {named('init')}, or leave that out."
        )
    notices.info("Going on from the head in %s.", folder)
    return str(folder)


def _choose_taps(
    options: TrainingOptions, wanted: Any, loaded: OpenedModel | None, captures: list[Capture]
) -> tuple[int, ...]:
    if captures:
        family, depth = captures[0].target.get("family"), captures[0].dimensions.depth
    else:
        assert loaded
        family, depth = type(loaded.target).__name__, len(loaded.target.blocks)
    may_read_final = not options.llama_cpp or (family == "GptOss" and options.kind == "eagle3")
    is_usual = not captures or captures[0].taps == usually_captured(depth)
    taps = checked_taps(wanted or (usual_taps(depth, may_read_final) if is_usual else captures[0].taps), depth)
    for capture in captures:
        if not set(taps) <= set(capture.taps):
            raise InputError(
                f"The head reads the layers {list(taps)}, and the capture holds {list(capture.taps)} "
                f"({capture.folder}). Choose among those with {named('draft_layers')}, or make a new capture."
            )
    if options.llama_cpp and (len(taps) != 3 or (depth in taps and not may_read_final)):
        raise InputError(
            f"llama.cpp needs three layer ids below {depth}, not {list(taps)}. "
            f"Give such {named('draft_layers')}, or make a new capture without any."
        )
    return taps


def _sample_count(options: TrainingOptions, placement: Placement) -> int | None:
    if options.samples or not options.steps:
        return options.samples
    return max(8, options.steps * batch_tokens(options, placement) // (_EPOCHS * options.answer_tokens))


def _settings(
    options: TrainingOptions, identity: str, loaded: OpenedModel | None, captures: list[Capture], taps: tuple[int, ...]
) -> dict[str, Any]:
    """Files count by what they hold, so that they may move. The rate may change, to recover from a NaN.

    So may the verifier, which is only a name in the head's files.
    """
    settings = dataclasses.asdict(options) | {"draft_layers": taps, "init": bool(options.init)}
    del settings["learning_rate"], settings["verifier"]
    settings["prompts"] = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in options.prompts]
    if captures:
        settings["from_capture"] = [identity, sum(each.token_count for each in captures)]
    else:
        assert loaded
        settings |= {"from_capture": None, "model": identity, "quantize": loaded.options.quantize}
    return json.loads(json.dumps(settings, default=os.fspath))
