"""Lists the OpenAI and vLLM request fields that kogtune doesn't implement, but can safely ignore."""

_WITH_ANY_VALUE = {
    *("metadata", "prediction", "prompt_cache_options", "prompt_cache_retention", "request_id"),
    *("safety_identifier", "service_tier", "session_id", "store", "user"),
}
# Clients often send these by default. Each is accepted only with a value at which it has no effect.
_WITH_THESE_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": ("",),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),  # equivalent here, because a non-empty `functions` is refused
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "priority": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
}


def is_neutral(name: str, value: object, is_chat: bool) -> bool:
    """Return whether ignoring this field, with this value, leaves the reply unchanged."""
    if name == "add_special_tokens":  # a chat gets its BOS from the template, and a plain prompt from the tokenizer
        return value is not is_chat and isinstance(value, bool)
    # 0 must not match False: a `logprobs` of 0 asks for the chosen token's logprob.
    alike = (it for it in _WITH_THESE_VALUES.get(name, ()) if isinstance(it, bool) == isinstance(value, bool))
    return name in _WITH_ANY_VALUE or value in alike
