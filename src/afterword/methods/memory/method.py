"""Memory RL: from settings to a curriculum, a memory and a learner."""

import math
from dataclasses import asdict, replace

from afterword.chat.codec import Ids
from afterword.chat.thinking import Thinking
from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.methods.memory.collector import MemoryCollector
from afterword.methods.memory.curriculum import Curriculum, Stage
from afterword.methods.memory.dialogues import read_dialogues
from afterword.methods.memory.learner import MemoryLearner, TurnPPO
from afterword.methods.memory.networks import Memory, MemoryShape
from afterword.methods.memory.policy import MemoryPolicy
from afterword.methods.memory.retention import Retention
from afterword.methods.memory.reward import with_memory_reward
from afterword.methods.memory.scripts import Script
from afterword.methods.memory.settings import MemorySettings, StageSettings
from afterword.methods.memory.stage_data import StageData
from afterword.methods.policy_gradient import method as pg_method
from afterword.model.blocks import blocks_of
from afterword.model.policy import Policy
from afterword.objectives.presets import preset
from afterword.rewards.scorer import Rewards
from afterword.sampling.interface import SamplingParams
from afterword.training.method import Context, Method, Workload

_TYPICAL_TOKENS = 4096
# Once nearly every answer is right, normalised advantages are mostly the critic's noise.
OBJECTIVE = replace(
    preset("ppo").objective,
    normalize_advantages=False,
    aggregation="row_mean",
    unlikelihood_coef=0.5,
)


def build(settings: MemorySettings, context: Context) -> Method:
    if settings.run.epochs:
        settings = settings.replace(steps=_count_steps(settings))
    settings = settings.replace(stages=settings.stages or _default_stages(settings))
    for number, given in enumerate(settings.stages[:-1], 1):
        if not (given.epochs or given.steps or given.patience or given.stop_at is not None):
            raise UsageError(f"Stage {number} would never end. Give it epochs or steps.")
    objective, resolved = pg_method.resolve_objective(settings, OBJECTIVE)
    own_loss = pg_method.own_loss(settings, objective)
    sources, memory_reward = with_memory_reward(settings.rewards.reward)
    rewards = Rewards(settings.rewards.replace(reward=sources), context.device)
    files = StageData(settings, rewards)

    policy = context.load_policy()
    if memory_reward and not context.is_dry_run:
        memory_reward.attach(policy.codec.encode, policy.network.get_input_embeddings().weight)
    memory = _memory(settings, policy)
    memory_policy = MemoryPolicy(policy, memory, settings.inputs.chat_template_kwargs)
    tags, unclosed = settings.thinking.think_tags, settings.thinking.think_unclosed
    thinking = Thinking(policy.codec.tokenizer, tags, unclosed)
    stages = [_build_stage(x, files, memory_policy, thinking, context) for x in settings.stages]
    if not (Memory.saved_with(settings.policy.model) or context.is_dry_run):
        memory_policy.centre_on(_typical_turns(stages[-1].scripts))
    length = sum(stage.steps for stage in stages)
    if not (settings.was_given("steps") or settings.run.epochs or length == math.inf):
        settings = settings.replace(steps=int(length))
    for stage in stages:
        for collector in filter(None, (stage.collector, stage.eval_collector)):
            collector.steps = settings.run.steps
            collector.epochs = settings.run.steps / stage.epoch_steps
    if not any("model" in stage.lrs for stage in stages):
        if settings.lora.lora_rank:
            raise UsageError("lora_rank would be ignored: no stage's lr names the model.")
        policy.requires_grad_(False)
        if not (settings.planning.shard or context.is_dry_run):
            scripts = (script for x in stages for script in (*x.scripts, *x.held_out))
            memory_policy.keep(line.ids for script in scripts for line in script)
    curriculum = Curriculum(stages, settings, files.digests)
    curriculum.workload = _workload(stages, settings)
    ppo = TurnPPO(context.engine, objective, settings, thinking, own_loss)
    shape = {f"memory_{name}": value for name, value in asdict(memory_policy.memory.shape).items()}
    del shape["memory_model_width"], resolved["advantage"]
    coef = _retain_coef(settings, stages, policy)
    resolved |= shape | {"stages": settings.stages, "retain_coef": coef}
    retention = Retention(memory_policy, coef, settings, context.engine) if coef else None
    learner = MemoryLearner(memory_policy, curriculum, ppo, retention)
    return Method(policy, curriculum, learner, curriculum.evaluate, resolved)


def _retain_coef(settings: MemorySettings, stages: list[Stage], policy: Policy) -> float:
    if settings.retain_coef is not None:
        return settings.retain_coef
    # A model that trains in full is meant to change.
    is_kept = settings.lora.lora_rank or not any("model" in stage.lrs for stage in stages)
    return 1.0 if policy.codec.tokenizer.chat_template and is_kept else 0.0


def _count_steps(settings: MemorySettings) -> int:
    """Turn the run's epochs into steps. An epoch is whole steps, as its last batch may be short."""
    if settings.inputs.data is None:
        raise UsageError("epochs counts passes over data. Give --data, or epochs in each stage.")
    dialogues, _ = read_dialogues(read_table(settings.inputs.data, settings.inputs.header, "data"))
    return settings.run.count_steps(math.ceil(len(dialogues) / settings.run.prompts_per_step), 1)


def _workload(stages: list[Stage], settings: MemorySettings) -> Workload:
    room = settings.sampling.max_new_tokens if any(x.settings.method == "rl" for x in stages) else 0
    scripts = [script for stage in stages for script in stage.scripts]
    lengths = [sum(max(len(x.ids), len(x.prompt_ids) + room) for x in script) for script in scripts]
    return Workload(lengths, settings.run.prompts_per_step * settings.groups.group_size)


def _default_stages(settings: MemorySettings) -> list[StageSettings]:
    half = settings.run.steps // 2
    supervised = [StageSettings(method="supervised", steps=half)] if half else []
    return [*supervised, StageSettings(lr=settings.fixed_lr / 10 or None)]


def _build_stage(
    stage: StageSettings,
    files: StageData,
    memory_policy: MemoryPolicy,
    thinking: Thinking,
    context: Context,
) -> Stage:
    settings = files.settings
    sampling = SamplingParams.of(settings.sampling)
    scripts, scorer = files.of(stage, "data", memory_policy)
    held_out, eval_scorer = files.of(stage, "eval_data", memory_policy)
    collector = MemoryCollector(memory_policy, sampling, thinking, scorer, stage.teacher_forcing)
    collector.processes, collector.stopwatch = context.processes, context.stopwatch
    if settings.groups.eval_temperature is not None:
        sampling = replace(sampling, temperature=settings.groups.eval_temperature)
    eval_collector = eval_scorer and replace(
        collector, sampling=sampling, scorer=eval_scorer, teacher_forcing=False
    )
    lrs, batch_size = _lrs(stage, settings), settings.run.prompts_per_step
    return Stage(stage, lrs, scripts, collector, held_out, eval_collector, batch_size)


def _lrs(stage: StageSettings, settings: MemorySettings) -> dict[str, float]:
    if isinstance(stage.lr, dict):
        lrs = {str(part): lr for part, lr in stage.lr.items()}
    else:
        parts = ["reader", "writer", *(["model"] if settings.lora.lora_rank else [])]
        lrs = dict.fromkeys(parts, stage.lr or settings.fixed_lr)
    if stage.method == "rl":
        lrs.setdefault("critic", max(lrs.values()))
    return lrs


def _memory(settings: MemorySettings, policy: Policy) -> Memory:
    """Load the memory of the run that `model` names, or else make a new one."""
    given = {name.removeprefix("memory_"): x for name, x in settings.shape.in_effect().items()}
    if path := Memory.saved_with(settings.policy.model):
        memory = Memory.load(path)
        for name, value in given.items():
            own = asdict(memory.shape)[name]
            if value != own:
                raise UsageError(f"{path} has memory_{name} {own!r}. Leave that setting out.")
        return memory
    layers = len(blocks_of(policy.network, "memory"))
    if given.get("banks", 1) > layers:
        raise UsageError(f"memory_banks cannot be more than the model's {layers} layers.")
    model_width = policy.network.get_input_embeddings().weight.shape[1]
    width = min(256, -(-model_width // 4) * 4)
    shape = MemoryShape(model_width, min(4, layers), 16, width, "sigmoid", "learned")
    return Memory(replace(shape, **given))


def _typical_turns(scripts: list[Script]) -> list[tuple[Ids, Ids]]:
    turns, tokens = [], 0
    for line in (line for script in scripts for line in script):
        turns.append((line.prompt_ids, line.answer_ids))
        if (tokens := tokens + len(line.ids)) > _TYPICAL_TOKENS and line.answer_ids:
            break
    return turns
