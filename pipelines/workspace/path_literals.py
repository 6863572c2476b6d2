"""The string literals in a user's code that may be paths, and which of them are only written to."""

import ast
import re
from collections import defaultdict
from functools import lru_cache

_MAX_PATH_LENGTH = 1024
# These pass a path on, so the call around them says what happens to it.
_PATH_FUNCTIONS = re.compile(
    "Path|str|format|fspath|join|joinpath|with_name|with_suffix|resolve|absolute|abspath|expanduser"
)
# These write to a path, or prepare for that.
_WRITE_FUNCTIONS = re.compile(
    r"(im)?write\w*|save\w*|dump|to_(csv|json|parquet|pickle)|mkdir|makedirs|touch"
    r"|basicConfig|\w*FileHandler|SummaryWriter|exists|is_?dir"
)
_WRITE_MODE = re.compile("[wax][bt+]*")


@lru_cache(maxsize=256)
def find_path_literals(*sources: bytes) -> tuple[frozenset[str], frozenset[str]]:
    """The literals that the modules may read, and those that it only writes.

    >>> find_path_literals(b"LOG = 'a.txt'; LOG.write_text(load('b.pt'))")
    (frozenset({'b.pt'}), frozenset({'a.txt'}))
    """
    # One module may define a path that another one reads, so names count across modules.
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    references = defaultdict(list)
    for node in parents:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            references[_get_name(node)].append(node)

    def is_only_written(node: ast.AST, visited_names: frozenset[str]) -> bool:
        while not isinstance(node, ast.stmt):
            node = parents[node]
            if isinstance(node, ast.Call) and not _PATH_FUNCTIONS.fullmatch(_get_name(node.func)):
                return _is_write_call(node)
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            return False
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = {_get_name(target) for target in targets} - visited_names
        uses = [use for name in names for use in references[name]]
        return bool(uses) and all(is_only_written(use, visited_names | names) for use in uses)

    inputs: set[str] = set()
    outputs: set[str] = set()
    for node in parents:
        text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if len(text) <= _MAX_PATH_LENGTH and text.isprintable() and text.strip("./\\ "):
            (outputs if is_only_written(node, frozenset()) else inputs).add(text)
    return frozenset(inputs), frozenset(outputs - inputs)


def _get_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else str(getattr(node, "attr", ""))


def _is_write_call(call: ast.Call) -> bool:
    if (name := _get_name(call.func)) != "open":
        return bool(_WRITE_FUNCTIONS.fullmatch(name))
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(
        isinstance(argument, ast.Constant) and _WRITE_MODE.fullmatch(str(argument.value))
        for argument in arguments
    )
