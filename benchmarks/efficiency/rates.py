"""The defaults against `dapo` at its best fixed rate: the samples needed to reach a reward.

Recorded runs are not made again, so a command that was stopped goes on where it was.
"""

from statistics import median

from benchmarks.efficiency.race import HEADER, best_rate, median_samples, parser, row, runs
from benchmarks.efficiency.tasks import TASKS


def main():
    arguments = parser(__doc__, list(TASKS), seeds=5).parse_args()
    seeds, lines = range(arguments.seeds), []
    for name in arguments.tasks:
        auto = runs(name, {"algorithm": "dapo_ul", "lr": "auto"}, seeds)
        best, tried = best_rate(name, {}, TASKS[name].lr, seeds)
        ratio = median_samples(auto) / median_samples(tried[best])
        added = median(map(optimizer_share, auto)) - median(map(optimizer_share, tried[best]))
        lines += [row(f"{name}, lr {lr:g}", results) for lr, results in tried.items()]
        lines.append(row(f"{name}, auto: {ratio:.2f} of the best, {added:+.0%} a step", auto))
    print(HEADER, *lines, sep="\n")


def optimizer_share(result):
    """Return the time of the optimiser's steps, where auto measures, over all the rest.

    The first step is left out, as auto calibrates in it once.
    """
    first, first_optimizer = result["first_step"]
    optimizer = result["optimizer_seconds"] - first_optimizer
    return optimizer / (result["seconds"] - first - optimizer)


if __name__ == "__main__":
    main()
