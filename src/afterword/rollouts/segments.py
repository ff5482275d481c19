"""A written sample as alternating prompts and outputs."""

from typing import Any

import jinja2

from afterword.errors import UsageError
from afterword.policy.text import Codec


def text_segments(
    content: Any,
    codec: Codec,
    split_token: str | None,
    template_arguments: dict[str, Any],
    where: str,
) -> list[str]:
    """Prompt, output, prompt, output... Each is encoded alone, so no token spans a boundary."""
    if isinstance(content, str):
        if split_token is None:
            return ["", content]
        prompt, marker, output = content.partition(split_token)
        if not marker:
            raise UsageError(f"{where} does not contain the split token {split_token!r}.")
        return [prompt + marker, output]
    if split_token is not None:
        raise UsageError(f"split_token would be ignored: {where} is already divided.")
    if isinstance(content[0], dict):
        try:
            return _chat_segments(content, codec, template_arguments, where)
        except UsageError:
            raise
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise UsageError(f"{where} does not fit the model's chat template: {error}") from None
    if len(content) % 2:
        raise UsageError(
            f"{where} has {len(content)} turns. Prompts and outputs must alternate, and end "
            "with an output."
        )
    return list(content)


def _chat_segments(
    messages: list[dict[str, Any]], codec: Codec, arguments: dict[str, Any], where: str
) -> list[str]:
    """An output runs from where generation would start, through the token that ends the turn."""
    whole = codec.tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    endings = [codec.decode([token]) for token in codec.eos_ids]
    segments, position = [], 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        prompt = codec.render(messages[:index], arguments)
        if not whole.startswith(prompt) or len(prompt) < position:
            raise UsageError(
                f"{where}: the chat template writes a finished reply in another way than it "
                "prompts for one. Give the sample as alternating prompt and output strings."
            )
        text = str(message.get("content") or "").strip()
        after = (
            whole.find(text, len(prompt)) + len(text)
            if text in whole[len(prompt) :]
            else len(prompt)
        )
        ends = [whole.find(eos, after) + len(eos) for eos in endings if eos in whole[after:]]
        end = min(ends, default=after)
        segments += [whole[position : len(prompt)], whole[len(prompt) : end]]
        position = end
    if not segments:
        raise UsageError(f"{where} has no assistant message after a prompt, so nothing to train.")
    return segments
