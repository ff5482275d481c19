"""Compile the pretend device, and make it torch's accelerator. That cannot be undone."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch


class _Module:
    """What `torch.cuda` is to CUDA. Its random numbers are the CPU's."""

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, _):
        return contextlib.nullcontext()

    stream = device

    def current_stream(self):
        return self  # which can synchronize too

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, _):
        pass

    def synchronize(self, *_):
        pass


def _histogram(values, *options):
    """Take integers too, as experts' routers expect of any device but the CPU."""
    return torch.histc(values.cpu().float(), *options).to(values)


def _compiled():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built = source.parent / "__pycache__" / f"device-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"]
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source, *paths]
        subprocess.run([*command, "-o", built.with_suffix(".part")], check=True)
        built.with_suffix(".part").rename(built)
    return built


torch.utils.rename_privateuse1_backend("pretend")
count_waits = ctypes.CDLL(str(_compiled())).count_waits  # for the device, since the start
torch._register_device_module("pretend", _Module())
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

_like_cuda = torch.library.Library("aten", "IMPL")
_like_cuda.impl("histc", _histogram, "PrivateUse1")
# A parameter's data may be replaced by another device's, which is how `Module.to` keeps ties.
_like_cuda.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
