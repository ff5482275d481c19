"""ILQL against supervised training on the right samples, from the warm start's own samples alone.

ILQL's guidance and the number of supervised passes are each chosen on the held-out rows.
"""

import json
from functools import partial

import afterword
from benchmarks.word_problems.task import SCORING, WordProblems, once, parser, right_value

PROMPTS, SAMPLES = 400, 8
GUIDANCES, EPOCHS = (0, 1, 2, 4, 8, 16), (1, 2)


def scored_samples(task):
    if not task.file("scored").exists():
        rows = task.rows("train")[:PROMPTS]
        sampling = {"samples": SAMPLES, "max_new_tokens": SCORING["max_new_tokens"], "seed": 0}
        replies = afterword.generate(model=task.warm_start("135M"), data=rows, **sampling)
        lines = []
        for place, line in enumerate(replies):
            row, reply = rows[place // SAMPLES], line["completion"]
            (score,) = right_value([[{"content": reply}]], [row["answer"]])
            lines.append(json.dumps({"prompt": row["prompt"], "completion": reply, "score": score}))
        task.file("scored").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return task.rows("scored")


def chosen(task, options):
    """Score the test rows with the best of some named pairs of a model and its settings."""
    held_out = {name: task.score(run, "held_out", **own)[0] for name, (run, own) in options.items()}
    run, own = options[max(held_out, key=held_out.get)]
    return {"held_out": held_out, "test": task.score(run, **own)}


def at_best_guidance(task, run):
    return chosen(task, {f"guidance {x}": (run, {"guidance": x}) for x in GUIDANCES})


def on_right_samples(task, start, epochs):
    rows = [x for x in scored_samples(task) if x["score"]]
    return task.train(f"right-{epochs}", algorithm="sft", model=start, data=rows, epochs=epochs)


def ilql(task, start):
    run = task.train("ilql", algorithm="ilql", model=start, data=scored_samples(task))
    return at_best_guidance(task, run)


def right_samples(task, start):
    options = {f"epochs {x}": (on_right_samples(task, start, x), {}) for x in EPOCHS}
    return chosen(task, options) | {"rows": sum(bool(x["score"]) for x in scored_samples(task))}


def guided_right_samples(task, start):
    """Train ILQL's heads alone, on all the samples, over the model of the right ones."""
    own = {"algorithm": "ilql", "data": scored_samples(task), "lr": 0, "epochs": EPOCHS[-1]}
    run = task.train("guided", model=on_right_samples(task, start, EPOCHS[-1]), **own)
    return at_best_guidance(task, run)


def main():
    given = parser(__doc__).parse_args()
    task = WordProblems(given.source, given.out)
    for method in (ilql, right_samples, guided_right_samples):
        once({"kind": method.__name__}, partial(method, task, task.warm_start("135M")))


if __name__ == "__main__":
    main()
