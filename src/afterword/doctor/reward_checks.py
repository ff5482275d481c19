"""The checks that concern the reward itself."""

from itertools import takewhile

from afterword.doctor.history import History
from afterword.doctor.spells import Found, Spell, fewest_steps, latest_spell
from afterword.doctor.trend import (
    change_in,
    collapse_in,
    has_improved,
    held_out_change,
    held_out_collapse,
)


def reward_collapse(history: History) -> Found:
    """Find a collapse of the training reward, or else of the held-out reward."""
    name, fall = "Training", history.samples_online and collapse_in(history.series("reward/mean"))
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


def _held_out_stayed_up(history: History, step: int) -> bool:
    change = held_out_change(history)
    is_recent = bool(history.evaluations) and history.evaluations[-1]["step"] > step
    return bool(is_recent and change and change.rose and not held_out_collapse(history))


def unscored(history: History) -> Found:
    """Find a run whose latest steps scored no completion at all."""
    lines = reversed(history.lines)
    idle = list(
        takewhile(lambda x: x.get("reward/unscored") and x.get("reward/mean") is None, lines)
    )
    if not idle or len(idle) < fewest_steps(history):
        return None
    return Spell(idle[-1]["step"]), (
        "No completion has been scored, so there is nothing to learn from. See why the reward "
        "returns None, or the environment fails."
    )


def abstentions(history: History) -> Found:
    """Find the reward that most often returns None."""
    names = [name for name in history.names("reward/") if name.endswith("/abstained")]
    spells = {name: latest_spell(history, name, lambda x: x > 0.05) for name in names}
    found = [(spell, name) for name, spell in spells.items() if spell]
    if not found:
        return None
    spell, name = max(found, key=lambda pair: (pair[0].until is None, pair[0].value))
    effect = (
        "Where another reward scores them, None counts as 0 in the sum, which ranks them against "
        "the rest of their group. Unless it abstains on whole groups, return a number."
        if len(names) > 1
        else "They are left out of training. See in samples.jsonl which they are."
    )
    reward = name.removeprefix("reward/").removesuffix("/abstained")
    return spell, f"The reward {reward} returns None for some completions. {effect}"


def tied_groups(history: History) -> Found:
    """Find steps in which most groups have a single reward, and so give no gradient."""
    # Ties are no fault once the task is solved, nor where a teacher still grades each token.
    bad = latest_spell(history, "groups/tied", lambda x: x > 0.8)
    if not bad or has_improved(history) or "teacher" in history.settings:
        return None
    return bad, (
        f"In {bad.value:.0%} of groups every completion has the same reward, so they give no "
        "gradient. Check the reward on samples.jsonl; then raise group_size or temperature, use "
        "prompts that the model sometimes solves, or set resample_tied."
    )


def held_out_gap(history: History) -> Found:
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
