"""Other libraries' and servers' options that would change an answer, so that a request with one can be refused."""

from typing import Any

# Those of transformers, OpenAI, vLLM, TGI and llama.cpp, each with the value at which it does nothing, if it has one.
FOREIGN_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("repeat_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("diversity_penalty", "top_logprobs", "top_a", "top_n_sigma", "mirostat"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("echo", "return_full_text", "use_beam_search", "watermark", "token_healing"), False),
    **dict.fromkeys(
        """do_sample max_length max_time max_output_tokens n_predict num_predict temp top_h eos_token_id
        forced_bos_token_id forced_eos_token_id bad_words bad_words_ids force_words_ids allowed_token_ids
        suppress_tokens begin_suppress_tokens sequence_bias exponential_decay_length_penalty dola_layers
        watermarking_config logits_processors prompt_logprobs prompt_embeds truncate truncate_prompt_tokens suffix
        system system_prompt tools tool_choice functions function_call response_format structured_outputs json_schema
        grammar guided_json guided_regex guided_choice guided_grammar structural_tag reasoning_effort enable_thinking
        chat_template chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens adapter
        adapter_id lora_request sampling_params generation_config generation_kwargs generate_kwargs
        extra_body""".split()  # noqa: SIM905
    ),
}


def is_idle(value: Any, idle: Any) -> bool:
    """Whether an option's value is empty, or is `idle`, which does nothing. A CSV cell gives it as text."""
    if value in (None, "", [], {}):
        return True
    return idle is not None and (value == idle or str(value).lower().removesuffix(".0") == str(idle).lower())
