"""`make gpu-check` itself: its wheels, its verdicts and its output."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from afterword.model.backends import choose
from afterword.model.backends.cuda.backend import CudaBackend
from benchmarks.speed import gpu_check, gpu_parts, gpu_steps, gpu_wheels


def test_the_wheels_are_all_that_is_needed_and_not_there():
    pins = gpu_wheels.needed(["trl", "pydantic"], [*gpu_wheels.THERE, "PyArrow"], "3.12", "x86_64")
    names = {pin.partition("==")[0] for pin in pins}
    assert {"trl", "datasets", "dill", "pydantic-core"} <= names
    assert not {"torch", "pyarrow", "tokenizers", "pytest"} & names


def test_only_a_lacking_package_is_unpacked_and_it_must_suit_this_python(tmp_path):
    def add(name, tags="py3-none-any"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-{tags}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")

    add("numpy")
    add("lacking")
    assert gpu_wheels.unpack_lacking(tmp_path, tmp_path / "site") == ["lacking"]
    assert [file.name for file in (tmp_path / "site").iterdir()] == ["lacking.py"]
    add("old", "cp27-cp27mu-manylinux1_x86_64")
    with pytest.raises(SystemExit, match="--python 3"):
        gpu_wheels.unpack_lacking(tmp_path, tmp_path / "site")


def test_a_check_fails_if_a_kernel_falls_back_though_its_numbers_are_right(monkeypatch):
    def without_triton():
        with monkeypatch.context() as patch:
            patch.setitem(choose._BACKENDS, "cpu", CudaBackend)
            patch.setitem(sys.modules, "afterword.model.backends.cuda.triton_backend", None)
            choose.backend_for_model(choose.choose_device("cpu"), None, None, choose.CudaParts())
        return gpu_parts.judged(True)

    checks, results = [("slow", without_triton), ("next", lambda: gpu_parts.judged(True))], []
    gpu_parts.part(lambda: checks)(lambda **result: results.append(result))
    assert [x.get("verdict") for x in results] == ["failed", "ok", None]
    assert "Triton cannot be used" in results[0]["reason"]


def test_the_step_fails_if_ours_fell_back_or_trl_never_ran(monkeypatch):
    ours = {"seconds": 1.0, "peak_gib": 1.0, "fallbacks": ["It decodes without CUDA graphs."]}
    sides = {"gpu.ours": ours, "gpu.trl": {"failed": "No module named 'trl'"}}
    monkeypatch.setattr(gpu_steps, "timed", lambda function, *_, **__: sides[function])
    results = gpu_check.step(float("inf"), None, "tiny")
    assert [x["verdict"] for x in results] == ["failed", "skipped", "failed"]


def test_both_sides_run_and_their_output_is_kept(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed.gpu_check", "--parts", "step"]
    subprocess.run([*command, "--out", tmp_path], cwd=Path(__file__).parents[2], check=True)
    results = json.loads((tmp_path / "results.json").read_text())["step"]
    assert {"afterword", "TRL"} <= {x["name"] for x in results if x["verdict"] == "measured"}
    assert "==> gpu.trl" in (tmp_path / "log.txt").read_text()
