"""Two gloo processes on loopback, with whole and with sharded weights, against one process."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import small_runs
import tiny
import torch
import worker

from afterword.distributed.torchrun import agreed_attempt

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    for mode in ("replicated", "sharded"):
        worker.run_case("ppo", folder / f"begun alone, {mode}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(tiny.__file__).parent), prepend=os.pathsep)
        subprocess.run([*TORCHRUN, worker.__file__, str(folder)], check=True, timeout=400)
    return folder


def assert_alike(ours, theirs):
    assert small_runs.logs(ours).get("samples.jsonl") == small_runs.logs(theirs).get(
        "samples.jsonl"
    )
    pairs = zip(
        *(small_runs.logs(folder)["metrics.jsonl"] for folder in (ours, theirs)), strict=True
    )
    for line, expected in pairs:
        # Each process reads what its prompts have in common.
        assert line.pop("tokens/prefilled", 0) >= expected.pop("tokens/prefilled", 0)
        # A split loses shared prefixes, and on the plain path saves padding.
        assert line.pop("tokens/computed") >= 0.75 * expected.pop("tokens/computed")
        assert line["lr"] == pytest.approx(expected["lr"], rel=0.01)  # it is below the atol
        torch.testing.assert_close(line, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        small_runs.weights(ours), small_runs.weights(theirs), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("case", worker.CASES)
def test_the_same_samples_and_gradients_as_one_process(root, tmp_path, case):
    """Three groups on two processes are uneven shares, and their rows are of unequal length."""
    expected = worker.run_case(case, tmp_path)
    folders = list(root.glob(f"*/{case}"))
    assert len(folders) >= 2
    for folder in folders:
        assert_alike(folder, tmp_path)
        for ours, theirs in zip(torch.load(folder / "gradients.pt"), expected, strict=True):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("mode", ["replicated", "sharded"])
def test_checkpoints_move_between_one_process_and_two(root, tmp_path, mode):
    worker.run_case("ppo", tmp_path / "whole", steps=3)
    assert_alike(root / f"begun alone, {mode}", tmp_path / "whole")
    moved = shutil.copytree(root / mode / "ppo", tmp_path / "moved")
    worker.run_case("ppo", moved, resume=True, steps=3)
    assert_alike(moved, tmp_path / "whole")


@pytest.mark.parametrize("mode", ["replicated", "sharded"])
def test_a_failure_in_one_process_saves_the_last_finished_step(root, tmp_path, mode):
    broken = shutil.copytree(root / f"broken, {mode}", tmp_path / "broken")
    assert [path.name for path in broken.glob("checkpoints/*")] == ["step-000001"]
    worker.run_case("ppo", broken, resume=True)
    assert_alike(broken, root / mode / "ppo")


def test_restarted_processes_agree_on_an_attempt_that_is_new():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)

    def join(rank):
        time.sleep(0.2 * (rank == 0))  # the others find what the last attempt left
        return agreed_attempt(torch.distributed.TCPStore("127.0.0.1", store.port), rank, 3)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(join, range(3))) == [1, 1, 1]
        assert list(pool.map(join, range(3))) == [2, 2, 2]
        store.add(f"joined/{store.add('attempts', 1)}/1", 1)  # these died while they were joining
        assert list(pool.map(join, range(3))) == [4, 4, 4]


def test_torchrun_restarts_from_the_checkpoint_when_a_process_is_killed(
    cli, model_folder, tmp_path
):
    (tmp_path / "fatal.py").write_text(
        "import os, pathlib\n"
        "def score(completions, trainer_state):\n"
        "    died = pathlib.Path('died')\n"
        "    is_due = trainer_state.global_step == 2 and os.environ['RANK'] == '1'\n"
        "    if is_due and not died.exists():\n"
        "        died.touch()\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return [len(text) for text in completions]\n"
    )
    settings = (
        "--data prompts.jsonl --reward fatal.py:score --steps 4 --max-new-tokens 5 --device cpu"
    )
    command = ["-m", "afterword", "train", "--model", model_folder, *settings.split()]
    command += ["--out", "run", "--resume", "--checkpoint-every", "0"]
    result = subprocess.run(
        [*TORCHRUN, "--max-restarts", "1", *command], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0 and "Resuming after step 2" in result.stderr, result.stderr
    assert [line["step"] for line in tiny.lines("run/metrics.jsonl")] == [1, 2, 3, 4]
