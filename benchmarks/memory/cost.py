"""What a turn costs as a conversation grows: through a memory, and with the history in a cache.

Both sides are SmolLM2-135M-Instruct in float32, and answer the same 64 queries with 8 tokens each.
The memory is untrained, which changes no cost. The turns of the two sides alternate, so that the
machine's noise falls on both.
"""

import time
from statistics import median

import torch
import transformers

from afterword.methods.memory.networks import Memory, MemoryShape
from afterword.methods.memory.policy import MemoryPolicy
from afterword.sampling.interface import SampleRequest, SamplingParams
from benchmarks.common import record, start_policy

MODEL, TURNS, QUERY, ANSWER = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 56, 8


def through_memory(policy, queries):
    recall = MemoryPolicy(
        policy, Memory(MemoryShape(policy.width, 4, 16, 256, "sigmoid", "learned")), {}
    )
    state = recall.memory.reset((0,))[None]
    with policy.fixed_weights(sampling=True):
        for ids in queries:
            (row,) = recall.answer(
                [SampleRequest(ids, (0,))], SamplingParams(ANSWER, temperature=0), state
            )
            assert len(row.response_ids) == ANSWER
            state = recall.write(state, [0], [ids + row.response_ids])
            recall.forget()
            yield state.nbytes


def with_history(model, queries):
    cache, pending = transformers.DynamicCache(config=model.config), ()
    for ids in queries:
        pending += ids
        for _ in range(ANSWER):
            output = model(torch.tensor([pending]), cache=cache, logits_to_keep=1)
            pending = (int(output.logits.argmax()),)
        yield sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@torch.no_grad()
def main():
    policy, plain = start_policy(MODEL), start_policy(MODEL).model
    policy.codec.has_ended = lambda *_: False  # every answer runs its length
    torch.manual_seed(0)
    queries = list(map(tuple, torch.randint(100, 20000, (TURNS, QUERY)).tolist()))
    sides = {"memory": through_memory(policy, queries), "history": with_history(plain, queries)}
    costs = {name: [] for name in sides}
    for _ in range(TURNS):
        for name, side in sides.items():
            began = time.process_time()
            held = next(side)
            costs[name].append((time.process_time() - began, held))
    sides["memory"].close()
    for start in (0, 28, 56):
        result = {"turns": f"{start + 1}-{start + 8}"}
        for name, all_costs in costs.items():
            seconds, held = zip(*all_costs[start : start + 8], strict=True)
            result[name] = {"CPU seconds": median(seconds), "KiB held": held[-1] / 2**10}
        record("memory_cost", result)


if __name__ == "__main__":
    main()
