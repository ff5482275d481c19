"""The checks and the verdict of a run that learns from preference pairs."""

from afterword.doctor.fault_intervals import Found, Spell, latest_spell
from afterword.doctor.history import RunHistory, Series
from afterword.doctor.trend import MetricChange, change_in, held_out_change


def overfitting(history: RunHistory) -> Found:
    """Find a held-out loss that has risen well above its lowest, while the training loss fell."""
    (steps, losses), training = history.series("eval/loss"), change_in(history.series("loss"))
    if not (history.learns_pairs and len(steps) > 1 and training and training.fell):
        return None
    best = int(losses.argmin())
    if losses[-1] <= 1.2 * losses[best]:
        return None
    return Spell(int(steps[best + 1])), (
        f"The held-out loss has risen from {losses[best]:.3g} at step {steps[best]} to "
        f"{losses[-1]:.3g}, while the training loss fell: the model is learning these pairs by "
        "heart. Make fewer passes, lower lr, or give --keep-best."
    )


def unlikely_chosen(history: RunHistory) -> Found:
    """Find DPO gaining its margin by making both replies far less likely."""
    lengths, beta = history.series("length/chosen").values, history.settings.get("dpo_beta")
    if not beta or not len(lengths):
        return None
    per_token = beta * lengths.mean()
    bad = latest_spell(history, "score/chosen", lambda x: x < -per_token)
    if not bad:
        return None
    return bad, (
        f"The chosen replies have lost {-bad.value / per_token:.2g} nats a token since the start, "
        "so probability is going to text that is in neither side. Read some samples; then lower "
        "lr, raise dpo_beta, or give --dpo-loss sigmoid sft."
    )


def pair_verdict(history: RunHistory) -> tuple[bool | None, str, MetricChange | None]:
    """Judge by the share of pairs that are ranked rightly before they are trained on.

    Returns the verdict (None where that shows no change), its evidence, and the change.
    """
    training = change_in(history.series("accuracy"))
    evidence = f"Training accuracy went {training}." if training else ""
    if held_out := held_out_change(history, "accuracy", "accuracy/interval"):
        evidence = f"Held-out accuracy went {held_out}. {evidence}"
        if held_out.rose:
            return True, f"It is learning. {evidence}", held_out
        if held_out.fell:
            return False, f"It is getting worse on held-out pairs. {evidence}", held_out
        return None, evidence, held_out
    unseen = change_in(_first_pass(history))
    if unseen and unseen.rose:
        evidence = f"Accuracy on pairs that it had not yet seen went {unseen}."
        return True, f"It is learning. {evidence}", unseen
    return None, evidence, unseen


def _first_pass(history: RunHistory) -> Series:
    (steps, accuracies), passes = history.series("accuracy"), history.series("passes")
    kept = steps <= passes.steps[passes.values <= 1].max(initial=0)
    return Series(steps[kept], accuracies[kept])
