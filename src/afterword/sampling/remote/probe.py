"""Check that a server has the policy's tokenizer and weights, and reports what it draws from."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from afterword.chat.codec import Ids
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.remote.requests import Translator
from afterword.sampling.remote.vllm import Choice, VLLMClient
from afterword.sampling.top_tokens import TopTokens
from afterword.trajectory import Trajectory

PROMPTS, PROMPT_TOKENS, TOP_TOKENS = 8, 160, 8
_TEXT = "Each of 12 bags had 30 beads. How many beads were there in all? The answer is"
_DECODED_IDS = 512
MOST_GAP = 0.25  # in logits; rounding to bfloat16 stays well below it
_LEAST_GAP = 1e-4  # float32's rounding
_BETTER_FIT = 4  # an explanation must fit so many times better than the right one


@dataclass(frozen=True)
class Expected:
    """The trainer's logits after each of the probe's prompts, as [prompts, vocabulary]."""

    logits: Tensor
    earlier: dict[int, Tensor]  # by version: the first, and the one before this


class Probe:
    """A few of the run's prompts, and the checks that are made with them.

    A gap from the trainer's log-probs may be only rounding, and one update moves them little. So a
    server fails if it is far off, and also if older weights or raw log-probs explain it far better.
    """

    def __init__(
        self, translator: Translator, prompts: Sequence[Ids], sampling: SamplingParams
    ) -> None:
        codec = translator.codec
        self._least_context = max(map(len, prompts), default=0) + sampling.max_new_tokens
        prompts = [ids for ids in prompts if ids]
        if not prompts:  # an agent writes its own
            text = codec.opened(next(codec.encode([_TEXT])))
            prompts = [text[:length] for length in range(len(text), 0, -2)]
        spread = prompts[:: max(1, len(prompts) // PROMPTS)][:PROMPTS]
        self._prompts = list(dict.fromkeys(ids[-PROMPT_TOKENS:] for ids in spread))
        # At 1, raw log-probs are right. Near 1 they are wrong, but would pass for rounding.
        self._temperature = 1.0 if sampling.temperature == 1 else 0.7
        one_token = SamplingParams(1, self._temperature, recorder=TopTokens(TOP_TOKENS))
        self._parameters = translator.parameters(SampleRequest((), (0,)), one_token)
        ordinary = range(0, codec.vocabulary, codec.vocabulary // _DECODED_IDS + 1)
        added = sorted(codec.tokenizer.get_added_vocab().values())[:_DECODED_IDS]
        self._ids = [x for x in (*ordinary, *added) if x < codec.vocabulary]
        self._text = codec.decode(self._ids)
        self._history: dict[int, Tensor] = {}

    @torch.no_grad()
    def expect(self, policy: Policy) -> Expected:
        """Run the policy as it is now. If it is sharded, all processes must call this."""
        rows = [Trajectory(prompt_ids=ids, response_ids=(0,)) for ids in self._prompts]
        logits = torch.empty(len(rows), policy.codec.vocabulary)
        with policy.fixed_weights():
            for part in policy.micro_batches(rows):
                outputs = policy.outputs([rows[index] for index in part])
                logits[part] = outputs.logits(slice(None)).to(logits)
        earlier = self._history
        self._history = dict([*earlier.items()][:1]) | {policy.version: logits}
        return Expected(logits, earlier)

    async def check_model(self, server: VLLMClient) -> None:
        """Check what can be checked before the server is given any weights."""
        # Releases of transformers differ in the spaces that they put between tokens.
        if "".join((await server.decode(self._ids)).split()) != "".join(self._text.split()):
            raise server.error(
                "has another tokenizer: the same ids mean other text. Start it with the "
                "--tokenizer of the model that is being trained."
            )
        context = await server.context_length()
        if context < self._least_context:
            raise server.error(
                f"holds {context:,} tokens in a context, and the longest prompt with its "
                f"completion needs {self._least_context:,}. Raise its --max-model-len."
            )

    async def check_logprobs(
        self, server: VLLMClient, adapter: str | None, expected: Expected
    ) -> None:
        calls = (server.generate(x, self._parameters, adapter, True) for x in self._prompts)
        choices = []
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            choices.append(result)
        if problem := self._problem(choices, expected, adapter is not None):
            raise server.error(problem)

    def _problem(self, choices: list[Choice], expected: Expected, is_adapter: bool) -> str | None:
        temperature = self._temperature
        gap = _gap(choices, expected.logits, temperature)

        def fits_better(logits: Tensor, temperature: float) -> bool:
            return gap > _LEAST_GAP and _BETTER_FIT * _gap(choices, logits, temperature) < gap

        flag = "Start it with --logprobs-mode processed_logprobs."
        if max(logprob for x in choices for _, logprob in x.top[0]) > 0:
            return f"returns logits in place of log-probs. {flag}"
        if fits_better(expected.logits, 1.0):
            return f"returns log-probs from before the temperature, not those it draws from. {flag}"
        for version, logits in expected.earlier.items():
            if fits_better(logits, temperature):
                cure = "--lora-targets that it supports" if is_adapter else "--load-format auto"
                return (
                    f"still answers with the weights of step {version}, though it took newer ones. "
                    f"Give it to this run alone, with {cure}, or with --no-enable-prefix-caching."
                )
        if gap <= MOST_GAP:
            return None
        return (
            f"does not hold the weights that are being trained: its log-probs are {gap:.2g} from "
            "the trainer's. Start it anew with `vllm serve MODEL`, on the same model, with no "
            "--quantization. The trainer's --frozen-precision must not be nf4."
        )


def _gap(choices: list[Choice], logits: Tensor, temperature: float) -> float:
    """Return the typical prompt's mean gap in log-probs, scaled as if the temperature were 1."""
    gaps = []
    for choice, own in zip(choices, (logits / temperature).log_softmax(-1), strict=True):
        known = [(token, logprob) for token, logprob in choice.top[0] if token < len(own)]
        ids, theirs = zip(*known or [(0, -torch.inf)], strict=True)
        gaps.append(float((own[list(ids)] - torch.tensor(theirs)).abs().mean()))
    return median(gaps) * temperature
