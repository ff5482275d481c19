import functools
import gc
import itertools
import json
import os
import signal

import hypothesis
import pytest
import tiny
import torch

from afterword.cli.main import main
from afterword.model.backends.cpu import library
from afterword.model.backends.cpu.allocator import kept_heap

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # tiny models gain nothing from more
# A shell starts its background jobs with Ctrl-C ignored, and several tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test can cut the power, so none need wait for the disk. A bad descriptor still fails.
os.fsync = os.fstat


@pytest.fixture(scope="session", autouse=True)
def compiled():
    """Or whichever test trains first on a new machine would find the compiling in its output."""
    with kept_heap():
        library.has_kernels(torch.float32)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model(tie_word_embeddings=True).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tool_model_folder(tmp_path_factory):
    import tool_model

    return tool_model.saved(tmp_path_factory.mktemp("tool_model"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Give the folder of a tiny vision-language model of a family."""
    import tiny_vision

    @functools.cache
    def folder(kind="idefics3"):
        return tiny_vision.saved(kind, tmp_path_factory.mktemp(kind))

    return folder


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    import servers

    return servers.saved(tmp_path_factory.mktemp("served"))


@pytest.fixture
def stand_in(served, monkeypatch):
    """Start a stand-in for vLLM, by default on that model. It is stopped after the test."""
    import servers

    monkeypatch.setattr("afterword.sampling.remote.pool._RETRY_SECONDS", 0.02)
    made = []

    def start(flags=servers.FLAGS, model=served):
        made.append(servers.StandIn(model, flags).start())
        return made[-1]

    yield start
    for server in made:
        server.stop()


@pytest.fixture
def train(tmp_path):
    """`tiny.train`, each time into a new folder."""
    numbers = itertools.count()
    return lambda **settings: tiny.train(tmp_path / f"run-{next(numbers)}", **settings)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in a folder that holds prompts.jsonl; returns status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"prompt": prompt, "answer": "1"}) for prompt in tiny.PROMPTS]
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def pytest_collection_finish():
    """Spare every later garbage collection the objects that the imports have made."""
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and every worker must find the same names."""
    return argname if isinstance(val, bytes) else None
