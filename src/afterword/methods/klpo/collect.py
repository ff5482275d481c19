"""`afterword.collect`: sample and score rollouts now, to train on them later."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from afterword._support import atomic
from afterword._support.generators import kept_generators
from afterword._support.progress import Progress
from afterword._support.terminal import messages
from afterword.distributed.torchrun import joined
from afterword.errors import RunError, UsageError, explained_failures
from afterword.keywords import CollectKeywords
from afterword.methods.common.online import OnlineSource
from afterword.methods.common.setup import RolloutSetup
from afterword.methods.klpo.records import Recording, has_plain_head
from afterword.methods.klpo.settings import CollectSettings
from afterword.methods.klpo.store import Store
from afterword.model.backends.choose import backend_for, choose_device
from afterword.model.io.loading import load_policy
from afterword.rewards.workers import closing_workers
from afterword.rollouts.summary import mean
from afterword.runs.prompting import save_with_store, with_run_prompting
from afterword.training.method import Context

log = logging.getLogger(__name__)

_MOST_UNSCORED = 5  # batches at the start


@kept_generators()
@closing_workers()
def collect(**settings: Unpack[CollectKeywords]) -> Path:
    """Add `steps` batches of rollouts to the store `out`, which is created if need be."""
    given = with_run_prompting(CollectSettings.parse(settings))
    path, device = Path(given.run.out).expanduser().absolute(), choose_device(given.policy.device)
    is_new = not (path / "store.json").exists()
    if is_new and path.exists() and (path.is_file() or any(path.glob("[!.]*"))):
        raise UsageError(f"{path} is neither a store nor an empty folder. Choose a new --out.")
    earlier = _count_shards(path)

    def after_full_disk() -> str:
        added = _count_shards(path) - earlier
        return (
            f"{added} of the {given.run.steps} batches are in the store. Free some space, then "
            f"run the same command with --steps {given.run.steps - added} to add the rest."
        )

    with (
        joined(backend_for(device).join_processes) as processes,
        explained_failures(next_step=after_full_disk),
    ):
        level = logging.INFO if processes.is_first and not given.run.quiet else logging.WARNING
        with messages(level):
            context = Context(device, processes, lambda: load_policy(given.policy))
            _fill(path, given, context)
    return path


def _count_shards(path: Path) -> int:
    return len(list(path.glob("shard-*.safetensors")))


def _fill(path: Path, given: CollectSettings, context: Context) -> None:
    setup, writes = RolloutSetup(given, context), context.processes.is_first
    policy, source, size = setup.policy, OnlineSource(given, setup), given.run.prompts_per_step
    records = given.records
    will_be_frozen = given.lora.lora_rank > 0 or "moment" in (records.record, records.correction)
    recording = Recording(policy, records, will_be_frozen and has_plain_head(policy), reused=True)
    recorder, estimator = recording.recorder(), recording.estimator
    if recording.kind != "sparse" and given.records.sizes_draws:
        raise UsageError("budget and head_size would be ignored: they need --record sparse.")
    source.mixture.record_with(recorder)
    form = f"sparse {estimator.correction} {estimator.budget}/{estimator.draws}"
    about = {
        "temperature": given.sampling.temperature,
        "record": form if recording.kind == "sparse" else recording.kind,
    }
    context.processes.wait()
    is_shown = writes and not given.run.quiet
    display = Progress("collecting", given.run.steps) if is_shown else nullcontext()
    with atomic.locked(path, writes), display as progress:
        store, written = None, 0
        if writes:
            store = Store.open_or_create(path, about | policy.codec.identity())
            save_with_store(given, path)
            written = len(store.shards())
            if recorder.layer and recording.kind == "hidden":
                store.save_head(recorder.layer)
        written = context.processes.gather([written])[0]
        rewards: list[float | None] = []
        # Numbered on from the store's last shard, so that adding to it repeats no sample.
        source.order.skip_to(written + 1)
        for step in range(written + 1, written + given.run.steps + 1):
            groups = source.groups(step, source.order.begin(step)[0])
            rollouts = [x for group in groups for x in group if x.reward is not None]
            is_last_try = step - written == min(given.run.steps, _MOST_UNSCORED)
            if is_last_try and not (rollouts or rewards):
                raise RunError(
                    f"No completion of {step - written} batches was scored. See why the reward "
                    "returns None or fails."
                )
            if store:
                store.append(rollouts, step)
            rewards += [rollout.reward for rollout in rollouts]
            if progress:
                progress.finish_step(step - written, f"{len(rewards):,} rollouts")
    if unscored := given.run.steps * size * given.groups.group_size - len(rewards):
        log.warning("Left out %d completions that failed, or that no reward scored.", unscored)
    added = f"{len(rewards)} {recording.kind} rollouts"
    log.info("Added %s, of mean reward %.3f, to %s.", added, mean(rewards), path)
