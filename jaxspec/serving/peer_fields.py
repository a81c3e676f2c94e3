"""Fields that other servers define: those of OpenAI, Anthropic, llama.cpp, vLLM, SGLang, TGI and Ollama."""

from collections.abc import Mapping, Sequence
from typing import Any

# They cannot change an answer.
IGNORED = frozenset(
    {
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "id_slot", "timings_per_token"),
    }
)
# Ollama, TGI and SGLang keep the sampler's fields in an object of this name.
GROUPS = ("options", "parameters", "sampling_params")

_IDLE_VALUES: dict[str, Sequence[Any]] = {
    # Samplers.
    "tfs_z tfs length_penalty best_of num_beams num_return_sequences guidance_scale": (1,),
    "mirostat mirostat_mode dynatemp_range top_a smoothing_factor": (0,),
    "no_repeat_ngram_size repetition_penalty_range epsilon_cutoff eta_cutoff penalty_alpha": (0,),
    "use_beam_search watermark watermarking": (False,),
    "penalize_nl penalize_newline": (True,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "logits_processors custom_logit_processor vllm_xargs": ("", [], {}),
    # Constraints, and where an answer ends.
    "structural_tag guided_whitespace_pattern": ("",),
    "stop_token_ids stop_regex bad_words allowed_token_ids": ("", []),
    "min_tokens min_new_tokens n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "reasoning_budget_message": ("",),
    # The prompt and the weights.
    "suffix chat_template template generation_prompt tool_prompt guideline task": ("",),
    "context documents images input_ids prompt_embeds session_params": ([], {}),
    "lora lora_path adapter_id": ("", []),
    "raw add_special_tokens": (False,),
    "parse_special": (True,),
    "truncate": (False, True),  # A number is TGI's, and cuts a prompt that fits.
    "truncate_prompt_tokens": (-1,),
    # The reply.
    "echo return_full_text include_stop_str_in_output no_stop_trim with_pieces": (False,),
    "post_sampling_probs return_tokens_as_token_ids decoder_input_details": (False,),
    "skip_special_tokens spaces_between_special_tokens parse_tool_calls include_reasoning separate_reasoning": (True,),
    "n_probs top_n_tokens": (0,),
    "reasoning_format": ("auto", "deepseek"),
    "modalities": (["text"],),
    "prompt_logprobs logprob_token_ids audio moderation": (),
    # Those that only some of this server's protocols take.
    "n n_cmpl": (1,),
    "logprobs top_logprobs": (0,),
    "prompt input messages system instructions system_prompt previous_response_id conversation": ("", []),
    "text": ({}, {"format": {"type": "text"}}),
    "tools functions output_config output_format chat_template_kwargs": ([], {}),
    "tool_choice function_call": ("auto", "none"),
    "parallel_tool_calls add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "reasoning reasoning_effort thinking think enable_thinking": (),
}
# Where a protocol lacks one of these, it is refused unless it has a value at which it does nothing.
LACKING: Mapping[str, Sequence[Any]] = {name: idle for names, idle in _IDLE_VALUES.items() for name in names.split()}
