"""Scoring given texts, with no model."""

import torch

from afterword.data.table import Table, read_table
from afterword.rewards.reward import Completion, RewardBatch
from afterword.rewards.scorer import Rewards
from afterword.settings.reward import RewardSettings


def scorer(reward, table, is_needed=True, **settings):
    parsed = RewardSettings.parse({"reward": reward, **settings})
    return Rewards(parsed, torch.device("cpu"), is_needed).scorer(table)


def completion(table, index, text, **fields):
    values = {"row": table.rows[index], "where": table.where(index), "ids": (index,)}
    values |= {"text": text, "answer": text, "replies": (text,), "answers": (text,)} | fields
    return Completion(**values)


def score(reward, texts=("a", "b", "c", "d"), row=None, **settings):
    table = Table("rows", [row or {"prompt": "p", "answer": "b"}] * len(texts))
    completions = [completion(table, index, text) for index, text in enumerate(texts)]
    return scorer(reward, table, **settings).score(RewardBatch(completions))


def totals(*arguments, **settings):
    return [item.total for item in score(*arguments, **settings)]


def first_total(reward, text, data, **fields):
    """Of `text` as a completion of the first row of `data`."""
    table = read_table(data)
    return scorer(reward, table).score(RewardBatch([completion(table, 0, text, **fields)]))[0].total
