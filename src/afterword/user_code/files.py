"""Import a user's FILE.py under a name that any process can import again.

A pool's processes find a function by its module's name. So the name spells the file's path, in
hexadecimal, below this module, whose finder reads it back. It cannot clash with another module's.
"""

import ast
import importlib
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # makes this a package

_NAME = re.compile(rf"{re.escape(__name__)}\.at_([0-9a-f]+)")
_sources: dict[str, bytes] = {}


def import_file(path: Path) -> ModuleType:
    """Import a file as a module. Two rewards from one file share it, until the file is edited."""
    source = path.read_bytes()
    search(path.parent)  # so that it can import its neighbours, as a script can
    root = _package_root(path, source)
    if root:
        search(root)
        name = ".".join([_name(root), *path.relative_to(root).with_suffix("").parts])
    else:
        name = _name(path)
    if _sources.get(name, source) != source:
        sys.modules.pop(name, None)
    _sources[name] = source
    importlib.invalidate_caches()
    return importlib.import_module(name)


def search(folder: Path) -> None:
    """Add a folder to the import path."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def readable(message: str) -> str:
    """Remove the spelled-out paths from the module names in `message`."""
    return re.sub(rf"{_NAME.pattern}(\.?)", lambda x: "" if x[2] else _path(x[1]).stem, message)


def _package_root(path: Path, source: bytes) -> Path | None:
    """Find the folder that holds the file's package; None if it has no relative import.

    Such a file is imported alone, since its package's `__init__.py` may need much that it does not.
    """
    nodes = ast.walk(ast.parse(source, path))
    level = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    above = path.parents[level - 1 :] if level else ()
    return next((folder for folder in above if not (folder / "__init__.py").exists()), None)


def _name(path: Path) -> str:
    return f"{__name__}.at_{bytes(path).hex()}"


def _path(digits: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(digits)))


class _Finder:
    """An import finder for the module names that spell a path."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        match = _NAME.fullmatch(name)
        if not match:
            return None
        path = _path(match[1])
        if not path.is_dir():
            return importlib.util.spec_from_file_location(name, path)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
        return spec


sys.meta_path.append(_Finder())
