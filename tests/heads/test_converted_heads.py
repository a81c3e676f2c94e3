import gguf
import pytest

import jaxspec
from jaxspec.converting.conversion import convert
from tests.support.families import IDS, family_folder
from tests.support.heads import drafts_and_logits, logit_error, write_dialect, write_eagle3

LLAMA3 = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
BLOCK = ["attn_norm", "attn_norm_2", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm"]
BLOCK += ["ffn_gate", "ffn_up", "ffn_down"]
KEYS = ["block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size", "rope.freq_base"]
KEYS += [f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length")]
KEYS += ["attention.layer_norm_rms_epsilon", "rope.dimension_count"]
KEYS += ["target_layers", "target_hidden_size", "norm_before_residual", "norm_before_fc"]


@pytest.fixture(scope="module")
def converted(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    flags = {"norm_before_fc": True, "norm_before_residual": True}
    write_eagle3(root / "head", llama, [1, 4, 7], layer={"rope_parameters": LLAMA3}, **flags)
    return root / "head", convert(root / "head", root / "head.gguf", "F32", llama)


def test_same_drafts_as_its_source(exact, converted):
    source, file = (drafts_and_logits(exact.with_draft(path), IDS[:41]) for path in converted)
    assert source[0] == file[0] and logit_error(file[1], source[1]) < 1e-5


def test_keys_and_tensors(converted):
    reader = gguf.GGUFReader(converted[1])
    own = {key[7:]: field for key, field in reader.fields.items() if key.startswith("eagle3.")}
    assert sorted(own) == sorted(KEYS)
    assert own["target_layers"].contents() == [1, 4, 7] and own["target_layers"].types[1] == gguf.GGUFValueType.INT32
    assert own["norm_before_fc"].contents() is True and own["target_hidden_size"].types == [gguf.GGUFValueType.UINT32]
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    outer = {"fc", "enc.output_norm", "output_norm", "output", "token_embd", "d2t", "rope_freqs"}
    assert set(tensors) == outer | {f"blk.0.{name}" for name in BLOCK}
    assert tensors["d2t"].tensor_type == gguf.GGMLQuantizationType.I64 and tensors["d2t"].data.max() > 300


def test_output_ids_become_boundaries_and_the_target_may_be_a_gguf(llama, usual_head, tmp_path):
    nested = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    head = write_dialect(usual_head[0], tmp_path / "head", "LlamaForCausalLMEagle3", pickled=True, eagle_config=nested)
    target = convert(llama, tmp_path / "target.gguf", "Q8_0")
    path = convert(head, tmp_path / "head.gguf", "Q8_0", target)
    assert gguf.GGUFReader(path).fields["eagle3.target_layers"].contents() == [2, 4, 5]
    assert len(jaxspec.load(target, path).propose(IDS[:9], 2)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fc_norm": True}, "fc_norm"),
        ({"norm_output": True}, "norm_output"),
        ({"ids": [1, 2]}, "2 layer ids"),
        ({"ids": [1, 2, 8]}, "final state"),
        ({"layer": {"num_hidden_layers": 2}}, "several layers"),
        ({"layer": {"attention_bias": True}}, "biases"),
        ({"layer": {"model_type": "qwen3"}}, "norms of queries"),
        ({"layer": {"sliding_window": 8, "layer_types": ["sliding_attention"]}}, "sliding window"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(llama, tmp_path, options, message):
    write_eagle3(tmp_path, llama, **{"ids": [2, 4, 5]} | options)
    with pytest.raises(jaxspec.InputError, match=f"{message}.*train --llama-cpp"):
        convert(tmp_path, tmp_path / "head.gguf", "F16", llama)
    assert not list(tmp_path.glob("*.gguf"))


def test_target_is_for_heads_and_heads_need_it(llama, usual_head, tmp_path):
    with pytest.raises(jaxspec.InputError, match="Give --target"):
        convert(usual_head[0], tmp_path / "out.gguf", "F16")
    with pytest.raises(jaxspec.InputError, match="is a whole model"):
        convert(llama, tmp_path / "out.gguf", "F16", llama)


@pytest.mark.oracle
def test_llama_cpp_loads_it(converted, tmp_path):
    import llama_cpp

    write_eagle3(tmp_path, family_folder("gpt_oss"), [1, 2, 3], norm_before_fc=True)
    for path in (converted[1], convert(tmp_path, tmp_path / "v3.gguf", "F16", family_folder("gpt_oss"))):
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        assert model and llama_cpp.llama_model_n_layer(model) == 1
        llama_cpp.llama_model_free(model)
