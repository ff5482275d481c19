"""Measure `serve` through the openai client: schemas, what a mask costs, streams and fairness.

    python -m benchmarks.agents.serving cost stream fairness
    python -m benchmarks.agents.serving fit --model random

A random model is tiny, and has the default model's tokenizer. Only the mask makes its replies fit.
The server has a process of its own, as it has in use.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import jsonschema
import openai
import tiny
import transformers
from schemas import SCHEMAS

from benchmarks.common import record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = [{"role": "user", "content": "Tell me a long story."}]


@contextmanager
def model_named(name):
    if name != "random":
        yield name
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as folder:
        tiny.model(**sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


@contextmanager
def served(model):
    command = [sys.executable, "-m", "afterword", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:
                yield client
        finally:
            server.terminate()


def ask(client, **body):
    return client.chat.completions.create(model="any", **body)


def typed(question, schema):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": [{"role": "user", "content": question}], "response_format": form}


def endless(model):
    """The bias with which a reply runs to its limit."""
    return {"logit_bias": {transformers.AutoTokenizer.from_pretrained(model).eos_token_id: -100}}


def seconds_of(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def fit(client, options):
    """Sample at temperature 1 until enough replies to each schema have ended by themselves."""
    counts, each = {"ended": 0, "fit": 0, "cut off": 0}, options.replies // len(SCHEMAS)
    for question, schema in SCHEMAS.items():
        validator, left = jsonschema.Draft202012Validator(schema), each
        while left:
            asked = {"n": left, "seed": sum(counts.values()), "max_tokens": 120, "temperature": 1}
            for choice in ask(client, **typed(question, schema), **asked).choices:
                if choice.finish_reason == "length":
                    counts["cut off"] += 1
                    continue
                left -= 1
                counts["ended"] += 1
                counts["fit"] += validator.is_valid(json.loads(choice.message.content))

    def refusal(schema):
        try:
            ask(client, **typed("Hi", schema))
        except openai.BadRequestError:
            return
        raise AssertionError("It was not refused.")

    bad = [{"enum": list(range(20_000))}, {"type": "integer", "minimum": 5, "maximum": 2}]
    return counts | {"slowest refusal": max(seconds_of(lambda x=x: refusal(x)) for x in bad)}


def cost(client, options):
    """Time each schema's reply, and as many free tokens after the same prompt, which is cached."""
    totals, tokens, bias = {"masked": 0, "free": 0}, 0, endless(options.model)
    for question, schema in SCHEMAS.items():
        masked = typed(question, schema) | {"seed": 0, "max_tokens": 16}
        count = ask(client, **masked).usage.completion_tokens
        instruction = "Answer with JSON alone, which follows this schema: "
        system = {"role": "system", "content": instruction + json.dumps(schema, ensure_ascii=False)}
        free = {"messages": [system, *masked["messages"]], "max_tokens": count, **bias}
        for name, body in [("free", free), ("masked", masked)]:
            totals[name] += seconds_of(lambda body=body: ask(client, **body))
        tokens += count
    each = {f"{name} ms": 1000 * seconds / tokens for name, seconds in totals.items()}
    return each | {"tokens": tokens, "cost": totals["masked"] / totals["free"] - 1}


def stream(client, options):
    asked = {"messages": STORY, "max_tokens": 300, "seed": 0, **endless(options.model)}
    began, times = time.perf_counter(), []
    for chunk in ask(client, **asked, stream=True):
        if chunk.choices[0].delta.content:
            times.append(time.perf_counter() - began)
    assert chunk.choices[0].finish_reason == "length"
    return {"pieces": len(times), "first": times[0], "whole": time.perf_counter() - began}


def fairness(client, options):
    """Time short calls alone, behind ten prompts of 8,000 tokens, and once their clients left."""
    rng, bias = random.Random(0), endless(options.model)

    def short_calls():
        times = []
        for _ in range(5):
            messages = [{"role": "user", "content": f"{rng.random()}: is that a small number?"}]
            body = {"messages": messages, "max_tokens": 8, **bias}
            times.append(seconds_of(lambda body=body: ask(client, **body)))
            time.sleep(rng.random() * median(times))
        return times

    times = {"alone": short_calls()}
    with ExitStack() as stack:
        for _ in range(10):
            ids = [rng.randrange(20, 250) for _ in range(8000)]
            long = client.completions.create(model="any", prompt=ids, max_tokens=8, stream=True)
            stack.enter_context(long)
        time.sleep(options.wait)  # later passes attend to more
        times["behind"] = short_calls()
    times["after they left"] = short_calls()
    alone = median(times["alone"])
    return times | {"wait": options.wait, "worst ratio": max(times["behind"]) / alone}


def main():
    experiments = {x.__name__: x for x in (fit, cost, stream, fairness)}
    parser = argparse.ArgumentParser()
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--wait", type=float, default=0)
    options = parser.parse_args()
    name_given = options.model
    with model_named(name_given) as options.model, served(options.model) as client:
        ask(client, **typed("Hi", {"type": "null"}), max_tokens=2)  # a warm-up
        for name in options.experiments:
            result = experiments[name](client, options)
            record("serving", {"experiment": name, "model": name_given} | result)


if __name__ == "__main__":
    main()
