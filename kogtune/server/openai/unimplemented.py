"""Lists the request fields of OpenAI and vLLM that kogtune doesn't implement, on at least one of the routes."""

# These can't change the answer.
IGNORED = frozenset(
    {
        *("metadata", "prediction", "prompt_cache_options", "prompt_cache_retention", "request_id"),
        *("safety_identifier", "service_tier", "session_id", "store", "stream_interval", "user"),
    }
)

# These could. Clients often send them by default, so each is accepted with the values at which it has no effect.
UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),  # equivalent here, because a non-empty `functions` is refused
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "separate_reasoning": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    **dict.fromkeys(("allowed_token_ids", "audio", "chat_template", "logprob_token_ids", "max_completion_tokens"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structural_tag"), ()),
    **dict.fromkeys(("moderation", "prompt_embeds", "prompt_logprobs", "repetition_detection"), ()),
    **dict.fromkeys(("thinking_token_budget", "truncate_prompt_tokens", "web_search_options"), ()),
}

# A chat gets its BOS from the template, and a plain prompt from the tokenizer.
UNIMPLEMENTED_IN_CHAT = UNIMPLEMENTED | {"add_special_tokens": (False,)}
UNIMPLEMENTED_IN_COMPLETIONS = UNIMPLEMENTED | {"add_special_tokens": (True,)}
