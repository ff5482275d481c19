"""One driver plays episodes of different ways, and with different parameters, together."""

from dataclasses import replace

import tiny

from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.inference.settings import EvalSettings
from afterword.model.policy import Policy
from afterword.rollouts.episodes.driver import play
from afterword.rollouts.episodes.way import Rollout
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.task import way_of
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler


def test_a_mixed_batch_gives_each_episode_what_it_gets_alone():
    closed = []

    class Echo:
        def reset(self):
            pass

        def step(self, action):
            return "?", len(action), False

        def close(self):
            closed.append(self)

    policy = Policy(tiny.model(), tiny.tokenizer())
    sampler, rollouts = PolicySampler(policy), []
    game = {"env": Echo, "max_turns": 3}
    for number, way in enumerate([{}, game, game | {"lock_step": False}, {}]):
        settings = EvalSettings.parse({"model": "-", "data": ["ab"], "max_new_tokens": 8} | way)
        table = with_prompts(read_table(settings.inputs.data), settings.inputs)
        request = SampleRequest(encode_task(table, policy.codec, settings)[0].ids, (number,))
        sampling = SamplingParams(max_new_tokens=2 + number, temperature=1 + number / 2)
        rollouts.append(
            Rollout(way_of(settings, table, policy.codec), 0, request, sampling, sampler)
        )
    alone = [play([replace(rollout)], sampler)[0] for rollout in rollouts]
    mixed = play(rollouts, sampler)
    assert [(x.rows, x.reward) for x in mixed] == [(x.rows, x.reward) for x in alone]
    assert [len(x.turns) for x in mixed] == [0, 3, 3, 0] and len(closed) == 4
    assert [x.temperature for x in mixed] == [1, 1.5, 2, 2.5]
