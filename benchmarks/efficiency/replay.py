"""KLPO's replay against `dapo` and against KLPO without it: the samples needed to reach a reward.

Every row is tuned alike: on its first three seeds, rates three times apart are tried until the
best has a worse one on each side. Recorded runs are not made again, so a command that was stopped
goes on where it was.
"""

from benchmarks.efficiency.race import HEADER, best_rate, parser, row, runs
from benchmarks.efficiency.tasks import TASKS

TUNING_SEEDS = range(3)
KLPO = {"algorithm": "klpo", "group_size": 1}
REPLAY = KLPO | {"updates_per_batch": 8}
PUBLISHED = {
    "klpo_route": "token",
    "baseline": "none",
    "normalize_advantages": False,
    "klpo_beta": 0.1,
    "klpo_beta_decay": False,
}
# Each row's settings, and where its search begins, as a share of the task's rate.
ROWS = {
    "dapo": ({}, 1),
    "replay": (REPLAY, 1 / 3),
    "klpo": (KLPO | {"baseline": "leave_one_out", "normalize_advantages": True}, 1),
    "dapo-8": ({"update_epochs": 8}, 1 / 3),
    "dapo-4": ({"update_epochs": 4}, 1 / 3),
    "published": (REPLAY | PUBLISHED, 1 / 3),
    "dapo-pairs": ({"group_size": 2}, 1),
    "dapo-8-pairs": ({"update_epochs": 8, "group_size": 2}, 1 / 3),
    "replay-4": (KLPO | {"updates_per_batch": 4}, 1 / 3),
}
# One change each to the row `replay`, at its rate.
CHANGES = [
    {"lr": "auto"},
    {"klpo_route": "token"},
    {"baseline": "none"},
    {"normalize_advantages": False},
    {"klpo_beta_decay": False},
    {"klpo_beta": 0.1},
    {"klpo_beta": 1.0},
    {"max_age": 0},
    {"group_size": 4},
]


def tuned(task, label):
    settings, share = ROWS[label]
    lr, _ = best_rate(task, settings, float(f"{TASKS[task].lr * share:.2g}"), TUNING_SEEDS)
    return settings | {"lr": lr}


def main():
    options = parser(__doc__, ["cipher", "sort", "maximum", "reviews"], seeds=10)
    options.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    options.add_argument("--changes", action="store_true", help="Also vary replay's defaults.")
    arguments = options.parse_args()
    seeds, lines = range(arguments.seeds), []
    for task in arguments.tasks:
        for label in arguments.rows:
            settings = tuned(task, label)
            lines.append(
                row(f"{task}, {label}, lr {settings['lr']:g}", runs(task, settings, seeds))
            )
        for change in CHANGES if arguments.changes else ():
            results = runs(task, tuned(task, "replay") | change, seeds)
            lines.append(row(f"{task}, replay with {change}", results))
    print(HEADER, *lines, sep="\n")


if __name__ == "__main__":
    main()
