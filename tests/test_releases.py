"""A program written against any release keeps working. Add a release's file; never remake one."""

import json
from pathlib import Path

import pytest
import surface

from afterword.methods.registry import ALGORITHMS
from afterword.settings.reward import THINK_TAGS

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return lambda name: json.loads((request.param / f"{name}.json").read_text())


def test_every_name_takes_the_arguments_that_it_took(release):
    now = dict(surface.names())
    then = {name: x for name, x in release("surface").items() if name.startswith("afterword.")}
    # Its default tags have since been corrected, to those of more families.
    then["afterword.thinking_weights"][5][2] = repr(THINK_TAGS)
    assert len(then) > 100 and not then.keys() - now.keys()
    for name, old in then.items():
        if old is None:
            continue
        in_order = [x for x in old if x[1] in BY_POSITION]
        assert now[name][: len(in_order)] == in_order, name
        assert all(x in now[name] for x in old), name
        assert all(x[2] != "required" or "VAR" in x[1] for x in now[name] if x not in old), name


def test_every_flag_takes_the_values_that_it_took(release):
    now = dict(surface.flags())
    then = {name: x for name, x in release("surface").items() if " " in name}
    assert len(then) > 200 and not then.keys() - now.keys()
    for flag, (count, choices) in then.items():
        assert now[flag][0] == count, flag
        assert not now[flag][1] or set(choices) <= set(now[flag][1]), flag


def test_every_algorithm_has_the_settings_that_it_had(release):
    for algorithm, names in release("settings").items():
        assert not set(names) - ALGORITHMS[algorithm].settings.model_fields.keys(), algorithm
