"""A loaded model, with the Q heads that guide its decoding if it is an ILQL run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from afterword.errors import UsageError
from afterword.inference.settings import GuidanceSettings
from afterword.methods.memory import networks
from afterword.methods.offline.q_heads import FILE_NAME, QHeads
from afterword.model.io.loading import load_policy
from afterword.model.policy import Policy
from afterword.runs.prompting import Given, with_prompting
from afterword.runs.stored_models import resolve
from afterword.sampling.interface import SamplingParams
from afterword.settings.model import ModelSettings
from afterword.settings.sampling import SamplingSettings


class OpenedModel:
    """Loads the model at its first use, and keeps it."""

    def __init__(self, settings: ModelSettings) -> None:
        stored = resolve(settings.model) if isinstance(settings.model, str) else None
        if stored and stored.side_files.find(networks.FILE_NAME):
            alone = f" For the model alone, give {stored.run / 'model'}." if stored.run else ""
            raise UsageError(
                f"{stored.name} answers through its memory: use `afterword chat`.{alone}"
            )
        self.settings = settings
        self._prompting = stored.prompting if stored else None
        self._heads_file = stored.side_files.find(FILE_NAME) if stored else None

    def with_prompting(self, given: Given) -> Given:
        """Fill in the settings of prompts that the user left open, from the model's run."""
        return with_prompting(given, self._prompting)

    @cached_property
    def policy(self) -> Policy:
        return load_policy(self.settings)

    @cached_property
    def heads(self) -> QHeads | None:
        return QHeads.load(self._heads_file, self.policy.device) if self._heads_file else None

    def samplings(
        self, settings: SamplingSettings, given: GuidanceSettings
    ) -> Iterator[tuple[float | None, SamplingParams]]:
        """Yield a way to sample for each guidance, or just one for a model without Q heads."""
        if given.guidance is not None and not self._heads_file:
            raise UsageError(
                "guidance would be ignored: it needs an ILQL run, or its export, as the model."
            )
        forbidden: dict[int, list[int]] = {}
        for previous, following in given.forbidden_pairs:
            if not 0 <= following < self.policy.codec.vocabulary:
                raise UsageError(f"forbidden_pairs has the id {following}, which is not a token.")
            forbidden.setdefault(previous, []).append(following)
        sampling = replace(SamplingParams.of(settings), forbidden=forbidden)
        if self.heads is None:
            yield None, sampling
            return
        top_k = settings.top_k or 20
        for guidance in given.guidance or [1.0]:
            guide = partial(self.heads.guided, guidance, top_k) if guidance else None
            yield guidance, replace(sampling, guide=guide, top_k=top_k)


def check_one_guidance(given: GuidanceSettings) -> None:
    if len(given.guidance or []) > 1:
        raise UsageError("Give one guidance here; only the command `afterword eval` takes several.")
