"""Turn a request into vLLM's sampling parameters, and its answer into a trajectory."""

import numpy as np
import torch

from afterword.errors import RunError, UsageError
from afterword.model.blocks import head_of
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.remote.vllm import Choice, Json
from afterword.sampling.top_tokens import TopTokens
from afterword.trajectory import SamplerRecord, Trajectory

_MOST_BIASES = 1024  # vLLM's limit
_NO_PROBABILITY = -9999.0  # how vLLM writes minus infinity, and NaN


class Translator:
    """What one policy's requests and answers are converted by. It reads no weights."""

    def __init__(self, policy: Policy) -> None:
        self.codec = codec = policy.codec
        rows = getattr(head_of(policy.network), "out_features", codec.vocabulary)
        # A padded head has rows that no token stands for. vLLM would draw them.
        self._bias = dict.fromkeys(range(codec.vocabulary, rows)[:_MOST_BIASES], -1e4)

    def parameters(self, request: SampleRequest, sampling: SamplingParams) -> Json:
        """Spell out how to sample, so that no default of the server's or the model's applies."""
        recorder, conditional = sampling.recorder, sampling.conditional_stop
        stop = sampling.stop + (conditional.strings if conditional else ())
        changes_logits = sampling.guide or sampling.forbidden or sampling.adjust
        if changes_logits or not isinstance(recorder, TopTokens | None):
            raise UsageError(
                "A server gives only the likeliest tokens' log-probs, and this method needs the "
                "model's logits. Leave server out, and use more devices with torchrun."
            )
        return {
            # One choice: vLLM draws choice i with seed + i, so those of two requests could repeat.
            "n": 1,
            "seed": int(np.random.default_rng(request.seed).integers(2**63)),
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p or 1.0,
            "logit_bias": self._bias or None,
            "logprobs": min(recorder.k, self.codec.vocabulary) if recorder else 0,
            "ignore_eos": True,  # the server's idea of it, that is
            "stop_token_ids": sorted(self.codec.eos_ids),
            "stop": stop,
            "detokenize": bool(stop),
            "include_stop_str_in_output": True,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def has_stopped_early(
        self, request: SampleRequest, sampling: SamplingParams, choice: Choice
    ) -> bool:
        """Check whether a server stopped at a conditional stop string that does not apply."""
        if not (sampling.conditional_stop and choice.has_stopped):
            return False
        return not sampling.has_ended(self.codec, request.prompt_ids, choice.ids)

    def trajectory(
        self, request: SampleRequest, sampling: SamplingParams, choice: Choice, versions: list[int]
    ) -> Trajectory:
        prompt, response, codec = request.prompt_ids, tuple(choice.ids), self.codec
        if min(choice.logprobs) <= _NO_PROBABILITY:
            raise RunError("The model's logits are not finite. Lower lr, or check its weights.")
        if max(response) >= codec.vocabulary:
            raise RunError(
                f"A server drew the id {max(response)}, which is no token. Cut the model's head to "
                "its tokenizer with model.resize_token_embeddings(len(tokenizer))."
            )
        has_ended = choice.has_stopped or sampling.has_ended(codec, prompt, response)
        if not has_ended and len(response) < sampling.max_new_tokens:
            raise UsageError(
                f"A server cut a completion off at {len(prompt + response):,} tokens, with its "
                "prompt. Start it with a larger --max-model-len, or lower max_episode_tokens."
            )
        logprobs = tuple(choice.logprobs) if sampling.temperature else (0.0,) * len(response)
        return Trajectory(
            prompt_ids=prompt,
            response_ids=response,
            finish="eos" if has_ended else "length",
            sampler_logprobs=logprobs,
            sampler_entropies=tuple(-x for x in logprobs),  # whose expectation is the entropy
            sampler_versions=tuple(versions),
            temperature=sampling.temperature,
            version=versions[0],
            prefilled=choice.prefilled,
            record=self._record(sampling, choice),
            completion=codec.completion(prompt, response, sampling.stop),
        )

    def _record(self, sampling: SamplingParams, choice: Choice) -> SamplerRecord | None:
        recorder = sampling.recorder
        if not isinstance(recorder, TopTokens):
            return None
        top = [entries[: recorder.k] for entries in choice.top]  # the drawn one may be an extra
        ids = torch.tensor([[token for token, _ in entries] for entries in top])
        logprobs = torch.tensor([[logprob for _, logprob in entries] for entries in top])
        tokens = [{"ids": x, "logprobs": y} for x, y in zip(ids, logprobs, strict=True)]
        return recorder.record(tokens, self.codec.vocabulary)
