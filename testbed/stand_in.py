"""A small server with vLLM's routes and its bad habits, on our own sampler.

tests/long/test_server_contract.py holds it to what the real one does.
"""

import argparse
import asyncio
import copy
import json
import socket
import threading
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.sampling.top_tokens import TopTokens

BLOCK = 32  # tokens; the prefix cache holds only whole blocks


def parse(flags):
    """vLLM's flags, with its defaults."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokenizer")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--max-model-len", type=int, default=256)
    parser.add_argument("--max-lora-rank", type=int, default=16)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--api-key")
    return parser.parse_known_args(flags)[0]


class Error(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass(eq=False)
class Adapter:
    name: str
    path: str
    policy: Policy


@dataclass(eq=False)
class Sequence:
    prompt: tuple
    parameters: dict
    seed: int
    adapter: Adapter | None
    ended: asyncio.Future
    policy: Policy | None = None  # whose keys and values it has; None until it is read
    ids: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    labels: list = field(default_factory=list)


class Engine:
    """The weights and the running sequences. Each step draws one token for all of them.

    Old keys under new weights are imitated by the old weights themselves: both are wrong.
    """

    def __init__(self, model, tokenizer, options):
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.padded = copy.deepcopy(tokenizer)  # vLLM draws from the whole head
        self.padded.add_tokens([f"<{n}>" for n in range(len(tokenizer), model.config.vocab_size)])
        self.base, self.label = self.policy(model), "default"
        self.adapters, self.resident = {}, None  # it has room for one
        self.running, self.cache = [], {}
        self.pause, self.is_broken, self.is_dead = None, False, False
        self.work, self.step_seconds = asyncio.Event(), 0

    def policy(self, model):
        return Policy(model, self.padded, fast=False)

    def reload(self, path):
        self.is_broken = not (files := list(Path(path).glob("*.safetensors")))
        if self.is_broken:
            raise Error(500, f"Cannot find any model weights with `{path}`")
        self.model = copy.deepcopy(self.model)
        for file in files:
            self.model.load_state_dict(safetensors.torch.load_file(file), strict=False)
        self.base = self.policy(self.model)

    def load_adapter(self, name, path):
        if name in self.adapters:
            raise Error(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path).exists():
            raise Error(404, f"Loading lora {name} failed: No adapter found for {path}")
        config = peft.LoraConfig.from_pretrained(path)
        if not self.options.enable_lora or config.r > self.options.max_lora_rank:
            raise Error(500, "Call to add_lora method failed")
        model = peft.PeftModel(copy.deepcopy(self.model), config)
        tensors = safetensors.torch.load_file(Path(path, "adapter_model.safetensors"))
        peft.set_peft_model_state_dict(model, tensors)
        self.resident = self.adapters[name] = Adapter(name, path, self.policy(model))

    def end(self, sequence, reason):
        self.running.remove(sequence)
        if not sequence.ended.done():
            sequence.ended.set_result(reason)

    async def run(self):
        while await self.work.wait():
            if self.running and self.pause != "keep":
                self.step()
                await asyncio.sleep(self.step_seconds)
            else:
                self.work.clear()

    def step(self):
        by_policy = defaultdict(list)
        for sequence in self.running:
            adapter = sequence.adapter
            if adapter and adapter is not self.resident:
                self.resident = adapter
                self.is_broken |= not Path(adapter.path).exists()
            if sequence.policy is None:
                sequence.policy = adapter.policy if adapter else self.base
                if len(sequence.prompt) > BLOCK:
                    key = adapter and (adapter.name, adapter.path), sequence.prompt[:BLOCK]
                    sequence.policy = self.cache.setdefault(key, sequence.policy)
            by_policy[sequence.policy].append(sequence)
        self.is_dead = self.is_broken
        for sequence in list(self.running) if self.is_dead else ():
            self.end(sequence, "error")
        for policy, sequences in () if self.is_dead else by_policy.items():
            sampler, recorder = PolicySampler(policy), TopTokens(policy.codec.vocabulary)
            with sampler.serving():
                futures = [sampler.submit(*self.next_token(x, recorder)) for x in sequences]
                for sequence, future in zip(sequences, futures, strict=True):
                    sampler.wait([future])
                    self.append(sequence, future.result())

    def next_token(self, sequence, recorder):
        given, ids = sequence.parameters, (*sequence.prompt, *sequence.ids)
        banned = list(map(int, given.get("logit_bias") or ()))
        sampling = SamplingParams(
            1,
            given.get("temperature", 1.0),
            given.get("top_k") or None,
            given["top_p"] if given.get("top_p", 1) < 1 else None,
            forbidden={ids[-1]: banned} if banned else {},
            recorder=recorder,
        )
        return SampleRequest(ids, (sequence.seed, len(sequence.ids))), sampling

    def append(self, sequence, sample):
        given, (token,) = sequence.parameters, sample.response_ids
        ids, logprobs = (sample.record.tensors[name][0] for name in ("ids", "logprobs"))
        if self.options.logprobs_mode != "processed_logprobs":
            logprobs = (logprobs * sample.temperature).log_softmax(-1)
        if self.options.logprobs_mode.endswith("logits"):
            logprobs = logprobs + 10
        table = dict(zip(ids.tolist(), logprobs.clamp(min=-9999).tolist(), strict=True))
        listed = dict.fromkeys([token, *list(table)[: given.get("logprobs") or 0]])
        top = [{"token_id": x, "logprob": table[x]} for x in listed]
        sequence.entries.append(top[0] | {"top_logprobs": top})
        sequence.ids.append(token)
        sequence.labels.append(self.label)
        stops = given.get("stop_token_ids") or []
        stops = stops if given.get("ignore_eos") else [*stops, self.tokenizer.eos_token_id]
        skips = given.get("skip_special_tokens", True)
        text = self.tokenizer.decode(sequence.ids, skips) if given.get("stop") else ""
        room = min(given["max_tokens"], self.options.max_model_len - len(sequence.prompt))
        if token in stops or any(stop in text for stop in given.get("stop") or ()):
            self.end(sequence, "stop")
        elif len(sequence.ids) >= room:
            self.end(sequence, "length")


class Routes:
    def __init__(self, engine):
        self.engine, self.seen = engine, []  # the bodies of the requests to sample

    def table(self):
        return {
            "/health": self.health,
            "/metrics": self.metrics,
            "/v1/models": self.models,
            "/weight_info": self.weight_info,
            "/inference/v1/generate": self.generate,
            "/detokenize": self.detokenize,
            "/pause": self.pause,
            "/resume": self.resume,
            "/collective_rpc": self.collective_rpc,
            "/reset_prefix_cache": self.reset_prefix_cache,
            "/update_weight_version": self.update_weight_version,
            "/v1/load_lora_adapter": self.load_lora_adapter,
            "/v1/unload_lora_adapter": self.unload_lora_adapter,
        }

    async def answer(self, request):
        path, key = request.url.path, self.engine.options.api_key
        try:
            is_guarded = key and path.startswith(("/v1", "/inference"))
            if is_guarded and request.headers.get("authorization") != f"Bearer {key}":
                raise Error(401, "Unauthorized")
            if path not in (table := self.table()):
                raise Error(404, "Not Found")
            if self.engine.is_dead:
                raise Error(503 if path == "/health" else 500, "EngineCore encountered an issue.")
            body = json.loads(await request.body() or "{}") | dict(request.query_params)
            reply = asyncio.ensure_future(table[path](body))
            gone = asyncio.ensure_future(request.receive())
            await asyncio.wait([reply, gone], return_when=asyncio.FIRST_COMPLETED)
            gone.cancel()
            if reply.cancel():
                return Response()
            return (JSONResponse if isinstance(reply.result(), dict) else Response)(reply.result())
        except Error as error:
            return JSONResponse({"error": {"message": error.message}}, error.status)

    async def health(self, body):
        return None

    async def metrics(self, body):
        running = sum(bool(x.ids) for x in self.engine.running)
        return f"vllm:num_requests_running{{}} {running}\n"

    async def models(self, body):
        base = {"id": "base", "parent": None, "max_model_len": self.engine.options.max_model_len}
        return {"data": [base, *({"id": x, "parent": "base"} for x in self.engine.adapters)]}

    async def weight_info(self, body):
        return {"weight_version": self.engine.label}

    async def generate(self, body):
        engine, given, name = self.engine, body["sampling_params"], body.get("model")
        prompt, options = tuple(body["token_ids"]), self.engine.options
        if name and name not in engine.adapters:
            raise Error(404, f"The model `{name}` does not exist.")
        if (given.get("logprobs") or 0) > options.max_logprobs:
            raise Error(400, "Requested sample logprobs is greater than max allowed")
        if len(prompt) >= options.max_model_len:
            raise Error(400, "The decoder prompt is longer than the maximum model length")
        if engine.pause in ("abort", "wait"):
            raise Error(503, "Generation is paused.")
        self.seen.append(body)
        sequences = [
            Sequence(prompt, given, given["seed"] + n, engine.adapters.get(name), asyncio.Future())
            for n in range(given.get("n", 1))
        ]
        engine.running += sequences
        engine.work.set()
        try:
            reasons = await asyncio.gather(*(x.ended for x in sequences))
        finally:
            engine.running = [x for x in engine.running if x not in sequences]
        if "error" in reasons:
            raise Error(500, "EngineCore encountered an issue.")
        choices = list(map(_choice, sequences, reasons))
        return {"choices": choices, "usage": {"prompt_tokens": len(prompt)}}

    async def detokenize(self, body):
        return {"prompt": self.engine.tokenizer.decode(body["tokens"])}

    async def pause(self, body):
        engine = self.engine
        engine.pause = body.get("mode", "abort")
        for sequence in list(engine.running) if engine.pause == "abort" else ():
            engine.end(sequence, "abort")
        while engine.pause == "wait" and engine.running:
            await asyncio.sleep(0.01)
        if body.get("clear_cache", "true") == "true":
            engine.cache.clear()
            for sequence in engine.running:
                sequence.policy = None

    async def resume(self, body):
        self.engine.pause = None
        self.engine.work.set()

    async def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.engine.reload(body["kwargs"]["weights_path"])

    async def reset_prefix_cache(self, body):
        if is_free := not any(x.policy for x in self.engine.running):
            self.engine.cache.clear()
        return {"success": is_free}

    async def update_weight_version(self, body):
        self.engine.label = body["new_version"]

    async def load_lora_adapter(self, body):
        self.engine.load_adapter(body["lora_name"], body["lora_path"])

    async def unload_lora_adapter(self, body):
        if not self.engine.adapters.pop(body["lora_name"], None):
            raise Error(404, "The lora adapter cannot be found.")


def _choice(sequence, reason):
    spans, start = [], 0
    for label, run in groupby(sequence.labels):
        spans.append({"version": label, "start": start, "end": (start := start + len(list(run)))})
    return {
        "token_ids": sequence.ids,
        "finish_reason": reason,
        "logprobs": {"content": sequence.entries},
        "weight_versions": spans,
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class StandIn:
    """The server, on loopback and on a thread. It can be stopped, and started again as new."""

    def __init__(self, folder, flags=(), port=None):
        self.options, self.port = parse(flags), port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # Loading patches torch for every thread, so it happens only here.
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.options.tokenizer or folder
        )
        self.thread = None

    @property
    def is_up(self):
        return self.thread is not None and not self.engine.is_dead

    @property
    def asked(self):
        """The prompts that it has sampled from, other than the probe's."""
        return [tuple(x["token_ids"]) for x in self.routes.seen if not x["priority"]]

    def start(self):
        self.engine = Engine(self.model, self.tokenizer, self.options)
        self.routes = Routes(self.engine)

        @asynccontextmanager
        async def lifespan(app):
            self.loop, self.steps = (
                asyncio.get_running_loop(),
                asyncio.create_task(self.engine.run()),
            )
            started.set()
            yield

        routes = [Route("/{path:path}", self.routes.answer, methods=["GET", "POST"])]
        app, started = Starlette(routes=routes, lifespan=lifespan), threading.Event()
        config = uvicorn.Config(app, loop="asyncio", ws="none", log_config=None, access_log=False)
        listener = socket.create_server(("127.0.0.1", self.port), backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()
        started.wait()
        return self

    @contextmanager
    def slowly(self):
        """Keep requests running for long enough that a test can act on them."""
        self.engine.step_seconds = 0.1
        yield
        self.engine.step_seconds = 0

    def stop(self):
        """Break every connection, as a killed server does."""

        def cut():
            self.server.should_exit = True
            for listener in getattr(self.server, "servers", ()):
                listener.close()
            for connection in list(self.server.server_state.connections):
                connection.transport.abort()

        if self.thread:
            self.loop.call_soon_threadsafe(cut)
            self.thread.join()
            self.thread = None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    known, flags = parser.parse_known_args()
    StandIn(known.model, flags, known.port).start().thread.join()
