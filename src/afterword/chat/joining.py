"""Join the samples of one episode into one trajectory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from afterword.trajectory import Row, Trajectory, Turn


def joined(samples: Sequence[Trajectory], onto: Trajectory | None = None) -> Trajectory:
    """Lay out samples in `Row`s, so that each sampled token is an action once, in its context.

    A sample extends the longest `Row` with which its prompt begins, or else starts a new one.
    With `onto`, the samples must go on from that trajectory's last row.
    """
    rows = list(onto.rows) if onto else []
    turns: list[Turn] = []
    for sample in samples:
        prompt = sample.prompt_ids
        held = [row.prompt_ids + row.response_ids for row in rows]
        begun = [(len(ids), place) for place, ids in enumerate(held) if prompt[: len(ids)] == ids]
        length, place = max(begun, default=(len(prompt), len(rows)))
        if not begun:
            rows.append(Row(prompt, ()))
        rows[place] = grown(grown(rows[place], prompt[length:], False), sample.response_ids, True)
        stop = len(rows[place].response_ids)
        start = stop - len(sample.response_ids)
        turns.append(Turn(place, start, stop, sample.completion, sample.finish))

    # Numbers for each action follow the order of the rows, which is not always that of time.
    ordered = [samples[i] for i in sorted(range(len(samples)), key=lambda i: turns[i].row)]
    if onto:
        ordered.insert(0, onto)
    record = samples[0].record
    if record is not None:
        records = [sample.record.tensors for sample in ordered if sample.record]
        record = replace(
            record, tensors={k: torch.cat([x[k] for x in records]) for k in records[0]}
        )
    *earlier, last = rows
    return replace(
        onto or samples[0],
        **last._asdict(),
        earlier=tuple(earlier),
        finish=samples[-1].finish,
        sampler_logprobs=tuple(x for sample in ordered for x in sample.sampler_logprobs),
        sampler_entropies=tuple(x for sample in ordered for x in sample.sampler_entropies),
        sampler_versions=tuple(x for sample in ordered for x in sample.sampler_versions),
        prefilled=sum(sample.prefilled for sample in ordered),
        record=record,
        turns=(*onto.turns, *turns) if onto else tuple(turns),
    )


def grown(row: Row, ids: tuple[int, ...], is_action: bool) -> Row:
    """Add ids to a row, as actions or as text that is only read."""
    flags = row.is_action or (True,) * len(row.response_ids)
    return Row(row.prompt_ids, row.response_ids + ids, flags + (is_action,) * len(ids))
