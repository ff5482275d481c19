"""Gather the wheels that `make gpu-check` needs on a machine that has no network.

They are the versions that are installed here, so run this in the development environment.
"""

import argparse
import importlib.metadata
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.markers import default_environment
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".wheels"
# Such a machine has the first three, and so the others, in versions that suit them.
THERE = [
    *("torch", "transformers", "peft", "accelerate", "filelock", "fsspec", "huggingface-hub"),
    *("jinja2", "numpy", "packaging", "psutil", "pyyaml", "safetensors", "sympy", "tqdm"),
]
_GLIBC_MINORS = range(17, 35)  # pip takes a wheel only if its own is listed


def needed(requirements, there, python, machine):
    """List, as `name==version`, all that the requirements bring to a Linux machine."""
    environment = default_environment() | {"sys_platform": "linux", "platform_system": "Linux"}
    environment |= {"python_version": python, "python_full_version": f"{python}.0"}
    environment |= {"platform_machine": machine}
    there, seen, versions = set(map(canonicalize_name, there)), set(), {}
    waiting = [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, asked_by = waiting.pop()
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name in there or (marker and not marker.evaluate(environment | {"extra": asked_by})):
            continue
        installed = importlib.metadata.distribution(name)
        versions[name] = installed.version
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(text), extra) for text in installed.requires or ()]
    return sorted(f"{name}=={version}" for name, version in versions.items())


def unpack_lacking(folder, target):
    """Unpack the wheels of the packages that this Python lacks, and return their names.

    It needs no pip, and changes nothing that is installed.
    """
    installed = {canonicalize_name(x.name) for x in importlib.metadata.distributions()}
    supported, names = set(sys_tags()), []
    for wheel in sorted(folder.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if name in installed:
            continue
        if supported.isdisjoint(tags):
            cure = 'make gpu-wheels ARGS="--python {}.{}"'.format(*sys.version_info)
            sys.exit(f"{wheel.name} does not run here. Gather the wheels with {cure}.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
        names.append(name)
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the other machine's version")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--has", nargs="+", default=[], help="more packages that it has already")
    parser.add_argument("--wheels", type=Path, default=FOLDER, help="its old wheels are deleted")
    given = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], "trl"]
    pins = needed(requirements, THERE + given.has, given.python, given.machine)
    for old in given.wheels.glob("*.whl"):
        old.unlink()
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    platforms = [f"--platform={system}_{given.machine}" for system in systems]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    options = [f"--python-version={given.python}", *platforms, f"--dest={given.wheels}"]
    subprocess.run([*download, *options, *pins], check=True)
    sizes = {x.name.partition("-")[0]: x.stat().st_size / 2**20 for x in given.wheels.glob("*.whl")}
    largest = ", ".join(f"{x} {sizes[x]:.0f}" for x in sorted(sizes, key=sizes.get)[:-6:-1])
    print(f"{len(sizes)} wheels, {sum(sizes.values()):.0f} MiB ({largest}), are in {given.wheels}.")


if __name__ == "__main__":
    main()
