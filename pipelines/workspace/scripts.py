"""Running a user's Python file, as it is on disk at this moment."""

import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import daer_core
from daer_core.errors import DaerError
from pipelines.workspace.code import find_imports, parse_file


def list_script_modules(script: Path) -> dict[str, Path]:
    """Return `script` and the files under its directory that it imports, by relative path."""
    modules: dict[str, Path] = {}
    queue = [script]
    while queue:
        file = queue.pop()
        relative_path = file.relative_to(script.parent)
        if relative_path.as_posix() not in modules and file.is_file():
            modules[relative_path.as_posix()] = file
            for _, target in find_imports(parse_file(file), ".".join(relative_path.parent.parts)):
                names = target.split(".")
                for count in range(1, len(names) + 1):
                    stem = script.parent.joinpath(*names[:count])
                    queue += [stem / "__init__.py", stem.with_name(f"{stem.name}.py")]
    return modules


def load_script_object(script: Path, base: str) -> Any:
    """An object of the file's one class that extends the named class of `daer_core`."""
    # A long-lived process must not keep an earlier version of what the file imports.
    _unload_modules(script)
    if str(script.parent) not in sys.path:
        sys.path.append(str(script.parent))

    module = sys.modules[f"daer_script_{script.stem}"] = ModuleType(f"daer_script_{script.stem}")
    module.__file__ = str(script)
    # Cached bytecode goes by whole seconds, and would miss a quick edit.
    cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(script.read_bytes(), script, "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = cached

    classes = {
        candidate
        for _, candidate in inspect.getmembers(module, inspect.isclass)
        if issubclass(candidate, getattr(daer_core, base))
        and candidate.__module__ == module.__name__
    }
    if len(classes) != 1:
        raise DaerError(f"{script}: expected one subclass of daer_core.{base}, not {len(classes)}")
    [candidate] = classes
    if missing := sorted(vars(candidate)["__abstractmethods__"]):
        raise DaerError(f"{script}: {candidate.__name__} has no method {', '.join(missing)}")
    return candidate()


def _unload_modules(script: Path) -> None:
    relative_paths = [Path(name) for name in list_script_modules(script)]
    files = {str(script.parent / path) for path in relative_paths}
    # A package without __init__.py has no file, but holds its old submodules as attributes.
    packages = {".".join(parent.parts) for path in relative_paths for parent in path.parents[:-1]}
    for name, module in list(sys.modules.items()):
        file = _get_module_file(module)
        if file in files or (file is None and name in packages):
            del sys.modules[name]
    importlib.invalidate_caches()


def _get_module_file(module: object) -> object:
    # Some modules make up attributes on request, or import more when asked for one.
    return inspect.getattr_static(module, "__file__", None)
