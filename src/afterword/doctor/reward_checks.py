"""The checks that concern the reward itself."""

from collections import defaultdict
from dataclasses import replace
from itertools import takewhile

from afterword.doctor.collapse import held_out_collapse, training_collapse
from afterword.doctor.fault_intervals import Found, Spell, fewest_steps, latest_spell
from afterword.doctor.history import RunHistory
from afterword.doctor.trend import change_in, held_out_change
from afterword.runs.folder import RunFolder


def reward_collapse(history: RunHistory) -> Found:
    """Find a collapse of the training reward, or else of the held-out reward."""
    name, fall = "Training", history.samples_online and training_collapse(history)
    if not fall:
        name, fall = "Held-out", held_out_collapse(history)
    elif _held_out_stayed_up(history, fall.step):  # the prompts grew harder, not the model worse
        return None
    if not fall:
        return None
    return Spell(fall.step), (
        f"{name} reward has collapsed from {fall.peak:.3g} to {fall.level:.3g}. Read the samples "
        "from then on; if the reward still works, start again with a lower lr, or set kl_coef."
    )


def _held_out_stayed_up(history: RunHistory, step: int) -> bool:
    change = held_out_change(history)
    is_recent = bool(history.evaluations) and history.evaluations[-1]["step"] > step
    return bool(is_recent and change and change.rose and not held_out_collapse(history))


def unscored(history: RunHistory) -> Found:
    """Find a run whose latest steps scored no completion at all."""
    lines = reversed(history.lines)
    idle = list(
        takewhile(lambda x: x.get("reward/unscored") and x.get("reward/mean") is None, lines)
    )
    if not idle or len(idle) < fewest_steps(history):
        return None
    return Spell(idle[-1]["step"]), (
        "No completion has been scored, so there is nothing to learn from. See why the reward "
        "returns None or fails, or the episodes fail."
    )


def reward_failures(history: RunHistory) -> Found:
    """Find the reward that fails on the most completions, as a judge does that is overloaded."""
    spells = {}
    for name in history.names("reward/"):
        if name.endswith("/failed") and name != "reward/failed":
            lines = [{name: 0} | line for line in history.lines]  # it is logged only if above 0
            spells[name] = latest_spell(replace(history, lines=lines), name, lambda x: x > 0.05)
    worst = _worst(spells)
    if not worst:
        return None
    spell, name = worst
    return spell, (
        f"The reward {name.removeprefix('reward/').removesuffix('/failed')} failed on "
        f"{spell.value:.0%} of completions, which are left out of training. Their notes in "
        "samples.jsonl give the reason."
    )


def _worst(spells: dict[str, Spell | None]) -> tuple[Spell, str] | None:
    """Pick the highest spell, and its name. One that goes on comes before any that has ended."""
    found = [(spell, name) for name, spell in spells.items() if spell]
    return max(found, key=lambda pair: (pair[0].until is None, pair[0].value), default=None)


def abstentions(history: RunHistory) -> Found:
    """Find the reward that most often returns None for only a part of a group."""
    names = [x for x in history.names("reward/") if x.endswith("/abstained")]
    rewards = [x.removeprefix("reward/").removesuffix("/abstained") for x in names]
    worst = _worst({reward: _uneven_abstentions(history, reward) for reward in rewards})
    if not worst:
        return None
    spell, reward = worst
    effect = (
        "Where another reward scores them, None counts as 0 in the sum, which ranks them against "
        "the rest of their group. Return a number for each, or None for the whole group."
        if len(names) > 1
        else "They are left out of training. See in samples.jsonl which they are."
    )
    return spell, f"The reward {reward} returns None for some completions of a group. {effect}"


def _uneven_abstentions(history: RunHistory, reward: str) -> Spell | None:
    name = f"reward/{reward}/abstained_unevenly"
    if len(history.series(name).values):
        return latest_spell(history, name, lambda x: x > 0.05)
    # Logs without that metric have only the share of all completions, so their samples must tell.
    spell = latest_spell(history, f"reward/{reward}/abstained", lambda x: x > 0.05)
    if not spell:
        return None
    last = spell.until or history.lines[-1]["step"]
    groups = defaultdict(set)
    for line in RunFolder(history.folder).read("samples", range(last - 4, last + 1)):
        if reward in line.get("rewards", ()):
            groups[line["step"], line["group"]].add(line["rewards"][reward] is None)
    return spell if not groups or {True, False} in groups.values() else None


def held_out_gap(history: RunHistory) -> Found:
    """Find overfitting: the training reward rose, and the held-out reward did not."""
    training, held_out = change_in(history.series("reward/mean")), held_out_change(history)
    if not (history.samples_online and training and held_out and training.rose) or held_out.rose:
        return None
    if held_out.after + held_out.margin >= training.after:  # training has only caught up with it
        return None
    last = history.evaluations[-1]["step"]
    if held_out.size + held_out.margin > training.size / 2 or 3 * last < 2 * len(history.lines):
        return None
    return Spell(last), (
        f"Training reward went {training}, but held-out reward went {held_out}. The model is "
        "learning these prompts, not the task: add more varied data, or raise kl_coef."
    )
