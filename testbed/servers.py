"""Servers for tests: the stand-in or, if AFTERWORD_TEST_VLLM is set, the real vLLM.

That variable holds the command, such as `vllm serve {model} --host 127.0.0.1 --port {port}`.
"""

import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import closing, nullcontext, suppress

import httpx2
import pytest
import tiny
import torch
from stand_in import StandIn, free_port

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.lora import lora_options, with_lora
from afterword.model.origin import Origin
from afterword.model.policy import Policy
from afterword.sampling.interface import SamplingParams
from afterword.sampling.remote.sampler import ServerSampler
from afterword.settings.optimizer import LoraSettings
from afterword.settings.server import ServerSettings
from afterword.trajectory import Trajectory

COMMAND = os.environ.get("AFTERWORD_TEST_VLLM")
CONTEXT = 224  # the server's; the model's is 256
LIMITS = ["--enable-lora", "--max-model-len", str(CONTEXT)]
ADVISED = ["--scheduling-policy", "priority", "--max-loras", "4", "--enable-prompt-tokens-details"]
FLAGS = [*LIMITS, *ADVISED, "--logprobs-mode", "processed_logprobs"]
RAW_FLAGS = [*LIMITS, "--logprobs-mode", "raw_logprobs"]
HTTP = httpx2.Client(trust_env=False, timeout=120, headers={"connection": "close"})
SHORT, LONG = (7, 8, 9), tuple(7 + n * n % 19 for n in range(140))  # LONG fills a cache block


def model(seed=0):
    """vLLM's kernels need wider heads than the usual tiny model's. Its output head is padded."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
    return tiny.model(seed=seed, vocab_size=tiny.VOCABULARY + 3, **sizes)


def saved(folder, seed=0):
    model(seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def policy(seed=0, lora_rank=0, tokenizer=None):
    network = model(seed)
    if lora_rank:
        network = with_lora(network, lora_options(LoraSettings(lora_rank=lora_rank)))
    result = Policy(network, tokenizer or tiny.tokenizer(), fast=False)
    result.origin = Origin()
    return result


@torch.no_grad()
def update(policy, size=0.02):
    """Move the weights that train, as a step would."""
    generator = torch.Generator().manual_seed(policy.version)
    for weight in policy.parameters():
        if weight.requires_grad:
            weight += size * torch.randn(weight.shape, generator=generator)
    policy.version += 1


@torch.no_grad()
def logprobs(network, prompt, response, temperature=1.0, vocabulary=None):
    """transformers' own log-probs before each token of the response, [tokens, vocabulary]."""
    logits = network(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return (logits[:, :vocabulary] / temperature).log_softmax(-1)


def gaps(network, sample: Trajectory):
    """How far each of a sample's log-probs is from the network's."""
    ids = sample.response_ids
    table = logprobs(network, sample.prompt_ids, ids, sample.temperature, tiny.VOCABULARY)
    return (table[range(len(ids)), ids] - torch.tensor(sample.sampler_logprobs)).abs()


def client(policy, servers, folder, temperature=1.0, seconds=60, new_tokens=8):
    settings = ServerSettings(server=[x.url for x in servers], server_timeout=seconds)
    sampling = SamplingParams(new_tokens, temperature)
    return closing(ServerSampler(policy, settings, folder, ProcessGroup(), [SHORT, LONG], sampling))


def refusal(server, policy, folder, **options):
    with client(policy, [server], folder, **options) as sampler:
        with pytest.raises(UsageError, match=f"The server at {server.url}") as caught:
            sampler.sample([], SamplingParams(1))
        return str(caught.value)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def call(server, route, body=None):
    method = "GET" if route in ("/health", "/metrics", "/weight_info", "/v1/models") else "POST"
    return HTTP.request(method, server.url + route, json=body)


def running(server):
    """Count the requests that have begun to draw tokens."""
    pattern = r"^vllm:num_requests_running\{.*\} (\S+)"
    return sum(map(float, re.findall(pattern, call(server, "/metrics").text, re.MULTILINE)))


class RealServer:
    """vLLM in a process group of its own, with the stand-in's methods."""

    slowly = nullcontext

    def __init__(self, folder, flags):
        port = free_port()
        self.url, self.process = f"http://127.0.0.1:{port}", None
        self.command = [x.format(model=folder, port=port) for x in shlex.split(COMMAND)]
        self.command += ["--dtype", "float32", *flags]

    @property
    def is_up(self):
        with suppress(httpx2.TransportError):
            return call(self, "/health").status_code == 200
        return False

    def start(self):
        opened = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self.process = subprocess.Popen(self.command, env=os.environ | opened, process_group=0)
        while not self.is_up:
            assert self.process.poll() is None, "vLLM did not start"
            time.sleep(1)
        return self

    def stop(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


def server(folder, flags=FLAGS):
    """Return a server of the chosen kind, not yet started."""
    return (RealServer if COMMAND else StandIn)(folder, flags)
