"""Makes a run's folder a head in the speculators format, with a model card and a plot."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxspec.drafters.eagle3_dialects import FLAGS, LAYER_IDS, Eagle3Config
from jaxspec.models.errors import notices
from jaxspec.models.layers.rope import rope_base
from jaxspec.storage import replacing, write_atomically
from jaxspec.training.capture import Capture
from jaxspec.training.objective import Vocabulary
from jaxspec.training.student import Tensors

PLOT = "curves.png"
_LAYER_KEYS = (
    *("hidden_act", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("max_position_embeddings", "sliding_window", "use_sliding_window", "layer_types"),
)


def write_head(folder: Path, config: Eagle3Config, tensors: Tensors, vocabulary: Vocabulary, capture: Capture) -> None:
    ids, size = np.asarray(vocabulary.ids, np.int64), config.target.vocabulary
    frozen = {
        "lm_head.weight": np.asarray(vocabulary.student),
        "embed_tokens.weight": capture.embedding(np.arange(size)),
    }
    if len(ids) < size:
        frozen |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(size), ids)}
    write_atomically(folder / "config.json", json.dumps(_configuration(config, tensors, len(ids), capture), indent=2))
    with replacing(folder / "model.safetensors") as partial:
        arrays = {name: np.ascontiguousarray(values) for name, values in (tensors | frozen).items()}
        partial.write_bytes(safetensors.numpy.save(arrays, metadata={"format": "pt"}))


def _configuration(config: Eagle3Config, tensors: Tensors, outputs: int, capture: Capture) -> dict[str, Any]:
    settings, target = config.layer_settings, capture.target
    rope = {"rope_type": "default", **settings.section("rope_parameters", "rope_scaling").table}
    layer = {key: settings.get(key) for key in _LAYER_KEYS if key in settings.table} | {
        "model_type": "qwen3" if "layers.0.self_attn.q_norm.weight" in tensors else "llama",
        "num_hidden_layers": config.layers,
        "vocab_size": config.target.vocabulary,
        "rms_norm_eps": config.epsilon,
        "attention_bias": "layers.0.self_attn.q_proj.bias" in tensors,
        "tie_word_embeddings": False,
        "rope_theta": rope_base(settings),  # For readers on transformers 4.
        "rope_parameters": rope | {"rope_type": rope.get("type", rope["rope_type"]), "rope_theta": rope_base(settings)},
    }
    # speculators opens the model that is named here, which it cannot do with a GGUF.
    verifier = target.get("name") if target.get("architectures") else None
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": verifier, "architectures": target.get("architectures", [])},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": outputs,
        "target_hidden_size": config.target.width,
        "num_target_layers": config.target.depth,
        "target_fingerprint": target.get("fingerprint"),
        "embed_requires_grad": False,
        LAYER_IDS: config.taps,
        **{name: getattr(config, name) for name in FLAGS},
    }


def write_card(folder: Path, capture: Capture, summary: list[str], command: str) -> None:
    source = "prompts that it invented" if capture.description.get("invented") else "prompts that were given to it"
    lines = [
        "---\nlibrary_name: speculators\ntags: [eagle3, speculative-decoding]\n---\n",
        "# An EAGLE3 draft head\n",
        f"Trained with jaxspec for `{Path(capture.target.get('name')).name}`, on that model's states over "
        f"{capture.token_count:,} tokens, from {source}. It cannot write text by itself.\n",
        *(f"- {line}" for line in summary),
        f"\n```sh\n{command}\n```\n",
        "The head is `config.json` and `model.safetensors`. Its embedding and output rows are the model's, under the "
        "model's licence. `capture/` holds the training texts: leave it out when you share the head.\n",
    ]
    if (folder / PLOT).exists():
        lines.append(f"![Loss and held-out acceptance]({PLOT})\n")
    write_atomically(folder / "README.md", "\n".join(lines))


def write_plot(folder: Path, metrics: list[dict[str, Any]]) -> None:
    if not importlib.util.find_spec("matplotlib"):
        notices.info("For a plot of the curves, install the extra `plots` and run the same command again.")
        return
    from matplotlib.figure import Figure

    figure, minutes = Figure(figsize=(9, 3.2), layout="constrained"), [line["seconds"] / 60 for line in metrics]
    loss, acceptance = figure.subplots(1, 2)
    loss.plot(minutes, [line["loss"] for line in metrics], marker=".")
    loss.set(xlabel="Minutes since the start", ylabel="Training loss")
    for position, shares in enumerate(zip(*(line["acceptance"] for line in metrics), strict=True), 1):
        acceptance.plot(minutes, 100 * np.array(shares), marker=".", label=f"Draft {position}")
    acceptance.set(xlabel="Minutes since the start", ylabel="Held-out acceptance, %", ylim=(0, None))
    acceptance.legend()
    with replacing(folder / PLOT) as partial:
        figure.savefig(partial, format="png", dpi=100)
