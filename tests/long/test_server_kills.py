"""A small form of benchmarks/servers/kills.py."""

import kills
import pytest


@pytest.mark.parametrize("settings", [{"shard": True}, {"lora_rank": 4, "max_lag": 2}], ids=str)
def test_two_trainers_and_two_servers_survive_kills(tmp_path, settings):
    victims = kills.run(tmp_path, kills=4, epochs=4, **settings)
    assert {victim.split()[0] for victim in victims} == {"trainer", "server"}
    kills.check_each_prompt_once_an_epoch(tmp_path / "run", epochs=4)
