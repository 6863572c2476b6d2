"""Digests of the code that a function can reach, without its comments, docstrings and types.

A top-level definition is reached when reached code names it. A method of a reached class is
reached when reached code names that attribute, on any object. So a stage depends on the few
methods of its `Task` that it calls. A class with a foreign base is reached whole.
"""

import ast
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import pipelines
from daer_core.errors import DaerError
from pipelines.store.files import DigestCache, hash_json, write_atomically

_ROOT = Path(pipelines.__file__).parent.parent
_PACKAGES = ("daer_core", "assets")
# Foreign bases that call no method of a subclass by themselves.
_PASSIVE_BASES = {"abc.ABC", "typing.Generic", "typing.Protocol", "pydantic.BaseModel"}
# Classes that reach stages as arguments, and so are named in no stage's code.
_ARGUMENT_MODULES = ("assets.artifacts",)
# The definition that stands for a module's other statements, and its templates.
_MODULE_BODY = ""


@dataclass
class _Definition:
    """`names` are dotted and absolute. A class's `members` are not in its own digest."""

    digest: str
    names: list[str]
    attributes: list[str]
    bases: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)


@dataclass
class _JsonCache:
    """The entries in the file `path`, if it has this `version`. Losing them costs only time."""

    path: Path
    version: str
    is_modified: bool = False

    @cached_property
    def entries(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads(self.path.read_bytes())[self.version])
        return {}

    def set_entry(self, key: str, value: object) -> None:
        self.entries[key], self.is_modified = value, True

    def save(self) -> None:
        if self.is_modified:
            with suppress(OSError):
                write_atomically(self.path, json.dumps({self.version: self.entries}).encode())
            self.is_modified = False


class CodeIndex:
    """Parses each version of a module once, and searches each version of the code once.

    The results are kept in `directory`.
    """

    def __init__(self, directory: Path, digests: DigestCache) -> None:
        self._digests, self._resolve = digests, cache(self._find_definitions)
        self._modules: dict[str, dict[str, _Definition]] = {}
        # A change to this module changes what its caches mean.
        self._parsed = _JsonCache(directory / "code.json", digests.hash_file(__file__) or "")
        self._reached = _JsonCache(directory / "reached.json", self._hash_packages())

    def hash_reachable(self, roots: Sequence[str], scripts: Sequence[Path] = ()) -> dict[str, str]:
        """Return a digest for each module of daer that `roots` and the user's `scripts` reach.

        Each root is the dotted name of a top-level definition.
        """
        key = hash_json([roots, list(map(self._digests.hash_file, scripts))])
        if key not in self._reached.entries:
            self._reached.set_entry(key, self._search_definitions(roots, scripts))
        return dict(self._reached.entries[key])

    def save(self) -> None:
        self._parsed.save()
        # A search during an edit belongs to neither version.
        if self._reached.is_modified and self._reached.version == self._hash_packages():
            self._reached.save()

    def _hash_packages(self) -> str:
        files = [
            os.path.join(parent, name)
            for package in _PACKAGES
            for parent, _, names in os.walk(_ROOT / package)
            for name in names
            if not name.endswith(".pyc")
        ]
        return hash_json(
            {
                os.path.relpath(file, _ROOT): self._digests.hash_file(file)
                for file in [__file__, *files]
            }
        )

    def _search_definitions(self, roots: Sequence[str], scripts: Sequence[Path]) -> dict[str, str]:
        queue = [*roots, *_ARGUMENT_MODULES]
        reached: dict[str, dict[str, str]] = defaultdict(dict)
        seen: set[str] = set()
        visited: set[tuple[str, str, frozenset[str]]] = set()
        attributes: set[str] = set()
        # The members of reached classes whose names no reached code has used yet.
        waiting: dict[str, list[tuple[str, str]]] = defaultdict(list)

        def follow_references(definition: _Definition) -> None:
            queue.extend(name for name in definition.names if name not in definition.bases)
            new = set(definition.attributes) - attributes
            attributes.update(new)
            for attribute in new:
                for member in waiting.pop(attribute, []):
                    add_definition(*member)

        def add_definition(
            module: str, name: str, overridden: frozenset[str] = frozenset()
        ) -> None:
            if (module, name, overridden) in visited:
                return
            visited.add((module, name, overridden))
            definitions = self._get_module(module)
            definition = definitions[name]
            reached[module][name] = definition.digest
            is_whole = bool(definition.members) and self._has_foreign_base(definition)
            members = set(definition.members) - overridden
            for member in members:
                if is_whole or member in attributes or member.startswith("__"):
                    add_definition(module, f"{name}.{member}")
                else:
                    waiting[member].append((module, f"{name}.{member}"))
            # A subclass hides each inherited member that it defines, unless it calls `super`.
            if not any(f"{module}.super" in definitions[f"{name}.{m}"].names for m in members):
                overridden |= members
            for base in definition.bases:
                for base_module, base_name in self._resolve(base):
                    add_definition(base_module, _MODULE_BODY)
                    add_definition(base_module, base_name, overridden)
            follow_references(definition)

        for script in scripts:
            for definition in _index_module("", parse_file(script)).values():
                follow_references(definition)
        while queue:
            if (dotted := queue.pop()) not in seen:
                seen.add(dotted)
                for module, name in self._resolve(dotted):
                    add_definition(module, _MODULE_BODY)
                    add_definition(module, name)
        return {module: hash_json(definitions) for module, definitions in reached.items()}

    def _find_definitions(self, dotted: str) -> list[tuple[str, str]]:
        """The definitions that a dotted name stands for: one, or all of a module's."""
        parts = dotted.split(".")
        for length in range(len(parts), 0, -1):
            if definitions := self._get_module(module := ".".join(parts[:length])):
                names = parts[length : length + 1] or [n for n in definitions if "." not in n]
                return [(module, name) for name in names if name in definitions]
        return []

    def _has_foreign_base(self, definition: _Definition) -> bool:
        for base in set(definition.bases) - _PASSIVE_BASES:
            own = [self._get_module(module)[name] for module, name in self._resolve(base)]
            if not own or self._has_foreign_base(own[0]):
                return True
        return False

    def _get_module(self, module: str) -> dict[str, _Definition]:
        if module not in self._modules:
            is_own = module.partition(".")[0] in _PACKAGES
            files = list_module_files(module) if is_own else []
            versions = [self._digests.hash_file(file) for file in files]
            if files and self._parsed.entries.get(module, [None])[0] != versions:
                definitions = _index_module(module, parse_file(files[0]), files[1:])
                self._parsed.set_entry(
                    module, (versions, {n: vars(d) for n, d in definitions.items()})
                )
            stored = self._parsed.entries[module][1] if files else {}
            self._modules[module] = {name: _Definition(**d) for name, d in stored.items()}
        return self._modules[module]


def list_module_files(module: str) -> list[Path]:
    """Return a module's source, and the templates in `<module>_files`; none if it has no source."""
    stem = f"{_ROOT}/{module.replace('.', '/')}"
    for source in (f"{stem}.py", f"{stem}/__init__.py"):
        # On a file system that ignores case, a class could pass for its module.
        if module.islower() and os.path.isfile(source):
            return [Path(source), *sorted(Path(f"{stem}_files").glob("*"))]
    return []


def raise_if_edited(modules: Iterable[str]) -> None:
    for file in (file for module in modules for file in list_module_files(module)):
        if file.stat().st_ctime_ns > pipelines.STARTED_NS:
            raise DaerError(f"{file} changed after this process started; start it again")


def parse_file(file: Path) -> ast.Module:
    """Return the syntax tree of `file` without its docstrings."""
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise DaerError(f"{file}: not valid Python: {error}") from None
    for node in ast.walk(tree):
        is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return tree


def find_imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str]]:
    """Yield each name that `tree`, a module of `package`, imports, with its absolute name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((a.asname or a.name, f"{module}.{a.name}") for a in node.names)


def _index_module(
    module: str, tree: ast.Module, templates: Iterable[Path] = ()
) -> dict[str, _Definition]:
    imports = defaultdict(list)
    for name, target in find_imports(tree, module.rpartition(".")[0]):
        # `import a.b` binds `a`.
        imports[name.partition(".")[0]].append(
            target if "." not in name else name.partition(".")[0]
        )
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Constant(...)

    def resolve_names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(
            r"[\w.]+", ast.unparse(node)
        ):
            first, dot, rest = ast.unparse(node).partition(".")
            yield from (target + dot + rest for target in imports.get(first, [f"{module}.{first}"]))
        else:
            for child in ast.iter_child_nodes(node):
                yield from resolve_names(child)

    def describe_nodes(nodes: list[ast.stmt]) -> _Definition:
        names = sorted({name for node in nodes for name in resolve_names(node)})
        children = (child for node in nodes for child in ast.walk(node))
        attributes = {child.attr for child in children if isinstance(child, ast.Attribute)}
        imported = [name for name in names if not name.startswith(f"{module}.")]
        digest = hash_json([list(map(ast.unparse, nodes)), imported])[:16]
        own = [name for name in names if name.partition(".")[0] in _PACKAGES]
        return _Definition(digest, own, sorted(attributes))

    groups: dict[str, list[ast.stmt]] = defaultdict(list, {_MODULE_BODY: []})
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef):
            # Only the fields of parameters that a stage reads can matter to it.
            is_config = module.endswith("params")
            for member in list(statement.body):
                is_split = is_config or isinstance(member, ast.FunctionDef)
                if is_split and (names := _list_bound_names(member)):
                    statement.body.remove(member)
                    groups[f"{statement.name}.{names[0]}"].append(member)
        if not _is_import(statement):
            for name in _list_bound_names(statement) or [_MODULE_BODY]:
                groups[name].append(statement)
    definitions = {name: describe_nodes(nodes) for name, nodes in groups.items()}
    for name, (statement, *_) in ((name, nodes) for name, nodes in groups.items() if nodes):
        if isinstance(statement, ast.ClassDef):
            bases = (b.value if isinstance(b, ast.Subscript) else b for b in statement.bases)
            definitions[name].bases = [dotted for b in bases for dotted in resolve_names(b)]
            members = (other.partition(".") for other in groups)
            definitions[name].members = [m for owner, _, m in members if owner == name and m]

    texts = [template.read_text(encoding="utf-8") for template in templates]
    body = definitions[_MODULE_BODY]
    body.digest = hash_json([body.digest, texts])[:16]
    body.attributes += sorted({name for text in texts for name in re.findall(r"\.(\w+)", text)})
    # A name that a module only imports, as a package's exports are, stands for its target.
    aliases = {name: _Definition("", targets, []) for name, targets in imports.items()}
    return aliases | definitions


def _is_import(statement: ast.stmt) -> bool:
    is_guarded = isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"
    return is_guarded or isinstance(statement, ast.Import | ast.ImportFrom)


def _list_bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [
        node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)
    ]
