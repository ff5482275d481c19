"""The allocator that training uses on a CPU."""

import platform
import shutil
import subprocess
import sys

import pytest
import torch

from afterword.model.backends.cpu.allocator import kept_heap

pytestmark = pytest.mark.skipif(
    not shutil.which("c++") or (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"),
    reason="needs a C++ compiler, and glibc on x86",
)


def test_a_freed_tensors_place_is_used_again():
    """As in a forward pass: each layer keeps one tensor and frees another of the same size."""
    script = """
import torch
from afterword.model.backends.cpu.allocator import kept_heap
with kept_heap():
    small = [torch.empty(1) for _ in range(4000)]
    del small[::2]  # as after any step, so that tensors' own records do not land between them
    tensors = [torch.empty(300_000) for _ in range(200)]
    holes = {tensor.data_ptr() for tensor in tensors[::2]}
    del tensors[::2]
    again = [torch.empty(300_000) for _ in range(100)]
print(sum(tensor.data_ptr() in holes for tensor in again))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert int(result.stdout) > 80


def test_tensors_are_aligned_and_outlive_the_allocator():
    sizes = [0, 1, 16_383, 16_384, 100_001, 1_000_003]
    before = [torch.full((size,), 1.0).to_mkldnn() for size in sizes[1:]]
    with kept_heap():
        inside = [torch.full((size,), 2.0) for size in sizes]
        packed = [tensor.to_mkldnn() for tensor in inside[1:]]
        del before
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**50)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in inside)
    assert [x.resize_(2 * len(x))[: len(x) // 2].sum() for x in inside] == [2 * n for n in sizes]
    assert [x.to_dense().sum() for x in packed] == [2 * n for n in sizes[1:]]


def test_a_cut_off_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "seven.cpp").write_text('extern "C" int seven() { return 7; }')
    script = f"""
from pathlib import Path
from afterword.model.backends.cpu import build
build.__file__ = {str(tmp_path / "build.py")!r}  # the sources lie beside it
build.ctypes.CDLL, load = (lambda path: Path(path)), build.ctypes.CDLL
file = build.load("seven", ["seven"], [])
file.write_bytes(file.read_bytes()[:1000])
build.ctypes.CDLL = load
assert build.load("seven", ["seven"], []).seven() == 7
"""
    subprocess.run([sys.executable, "-c", script], check=True)
