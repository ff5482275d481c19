"""Fields that clients send, and that a route may not read: the harmless, and the refused."""

from typing import NamedTuple

# They change nothing in a reply, and clients send them as a matter of course.
WITHOUT_EFFECT = {
    "cache_control",
    "diagnostics",
    "include",
    "inference_geo",
    "max_tool_calls",  # of hosted tools
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "speed",
    "store",
    "stream_options",
    "truncation",  # a context that is too long is refused
    "user",
}


class Unsupported(NamedTuple):
    cure: str
    harmless: tuple[object, ...] = (False, "", [], {})  # the values that ask for nothing


def _each(names: str, rule: Unsupported) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), rule)


_LEAVE = "Leave it out."
# They would change the reply, in OpenAI's or Anthropic's service, or in vLLM or llama.cpp.
UNSUPPORTED = {
    "audio": Unsupported("Ask for text."),
    "background": Unsupported("Wait for the response."),
    "conversation": Unsupported("Send previous_response_id."),
    "prompt": Unsupported("Send the messages themselves, or call /v1/completions."),
    "stop_token_ids": Unsupported("Give their text as stop."),
    **_each("functions function_call", Unsupported("Send tools and tool_choice.")),
    **_each("container mcp_servers web_search_options", Unsupported("Give the model functions.")),
    **_each("allowed_token_ids bad_words", Unsupported("Give logit_bias.")),
    **_each(
        "grammar guided_choice guided_grammar guided_json guided_regex json_schema "
        "structured_outputs",
        Unsupported("Give a JSON schema, as response_format in /v1/chat/completions."),
    ),
    **_each(
        "chat_template context_management continue_final_message documents dry_multiplier echo "
        "ignore_eos include_stop_str_in_output min_tokens mirostat n_predict prompt_logprobs "
        "suffix top_a truncate_prompt_tokens use_beam_search xtc_probability",
        Unsupported(_LEAVE),
    ),
    **_each(
        "add_generation_prompt best_of length_penalty n repeat_penalty tfs_z typical_p",
        Unsupported(_LEAVE, harmless=(1,)),
    ),
    # Each of these belongs to another route.
    **_each(
        "chat_template_kwargs logprobs output_config reasoning_effort response_format "
        "stop_sequences system thinking tool_choice tools top_logprobs",
        Unsupported("Leave it out, or call a route that has it."),
    ),
}
