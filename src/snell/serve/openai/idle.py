"""The parameters that aren't applied, and are taken where they can't change an answer."""

# With any value. Some only tune a feature whose own switch is in the next table.
_ALWAYS = {
    # OpenAI's
    "metadata",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
    # llama.cpp's
    "backend_sampling",
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "id_slot",
    "n_cache_reuse",
    "n_discard",
    "n_keep",
    "reasoning_control",
    "return_progress",
    "speculative.n_max",
    "speculative.n_min",
    "speculative.p_min",
    "sse_ping_interval",
    "timings_per_token",
    # vLLM's
    "guided_decoding_backend",
    "length_penalty",
    "priority",
    "request_id",
    "session_id",
    "spaces_between_special_tokens",
    "truncation_side",
}
# With these values, at which they ask for nothing.
_OFF: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "verbosity": ("medium",),
    # llama.cpp's
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "lora": ([],),
    "min_keep": (0, 1),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "parse_tool_calls": (True,),
    "penalize_nl": (True,),
    "post_sampling_probs": (False,),
    "reasoning_budget": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    # vLLM's
    "add_special_tokens": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "early_stopping": (False,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


def is_idle(name: str, value: object) -> bool:
    return name in _ALWAYS or value in _OFF.get(name, ())
