"""`eval` for a run that has a memory."""

from afterword._support.json_types import JsonObject
from afterword.chat.thinking import Thinking
from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.inference.settings import EvalSettings
from afterword.methods.memory.collector import MemoryCollector
from afterword.methods.memory.conversation import load_memory_policy
from afterword.methods.memory.dialogues import read_dialogues
from afterword.methods.memory.reward import with_memory_reward
from afterword.methods.memory.scripts import encode_scripts
from afterword.model.backends.choose import choose_device
from afterword.rewards.scorer import Rewards
from afterword.sampling.interface import SamplingParams

_NOT_WITH_MEMORY = """env tools agent agent_command chat prompt_column long_prompts samples guidance
forbidden_pairs eval_reward"""


def evaluate_memory(given: EvalSettings) -> JsonObject:
    for name in filter(given.was_given, _NOT_WITH_MEMORY.split()):
        if not given.is_stored(name):
            raise UsageError(f"{name} would be ignored: it needs a model without memory.")
    dialogues, turns = read_dialogues(
        read_table(given.inputs.data, given.inputs.header), given.inputs.system_prompt
    )
    sources, memory_reward = with_memory_reward(given.rewards.reward)
    scorer = Rewards(
        given.rewards.replace(reward=sources), choose_device(given.policy.device)
    ).scorer(turns)
    memory_policy = load_memory_policy(given.policy, given.inputs)
    policy = memory_policy.policy
    if memory_reward:
        memory_reward.attach(policy.codec.encode, policy.network.get_input_embeddings().weight)
    thinking = Thinking(policy.codec.tokenizer, given.thinking.think_tags)
    collector = MemoryCollector(memory_policy, SamplingParams.of(given.sampling), thinking, scorer)
    collector.control = given.memory_control or "intact"
    return collector.evaluate(
        encode_scripts(dialogues, memory_policy, given.sampling), given.policy.seed
    )[0]
