"""A conservative test of whether a program can observe its interpreter's hash seed.

The seed is fixed when an interpreter starts, so games of different seeds can share a process only if their
agent cannot observe it. The test is valid if it imports only `isolation.SHAREABLE_MODULES`.
"""

import ast

# Each creates a set, returns a hash, or reaches one of those without naming it.
_UNSAFE_NAMES = {
    *("set", "frozenset", "hash", "KeysView", "ItemsView", "get_origin"),
    *("eval", "exec", "getattr", "globals", "locals", "vars", "attrgetter", "methodcaller"),
}
_SAFE_SPECIAL_NAMES = {"__init__", "__name__"}
_DICT_VIEWS = {"keys", "items"}  # their operators return sets
_ITERATING_CALLS = {"dict", "enumerate", "list", "max", "min", "sorted", "tuple"}


def can_observe_hash_seed(tree: ast.AST) -> bool:
    """Return whether the program with the syntax tree `tree` may depend on the hash seed."""
    nodes = list(ast.walk(tree))
    safe_nodes = {child for node in nodes for child in _find_safe_children(node)}
    return any(_is_unsafe(node) for node in nodes if node not in safe_nodes)


def _find_safe_children(node: ast.AST) -> list[ast.expr]:
    """Return set literals that are only tested for membership, and dict views that are only iterated."""
    match node:
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[ast.Set() as literal]):
            return [literal]
        case ast.For(iter=ast.Call(func=method)) | ast.comprehension(iter=ast.Call(func=method)):
            pass
        case ast.Call(func=ast.Name(id=name), args=[ast.Call(func=method)]) if name in _ITERATING_CALLS:
            pass
        case _:
            return []
    return [method] if isinstance(method, ast.Attribute) and method.attr in _DICT_VIEWS else []


def _is_unsafe(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name) if name in _DICT_VIEWS:
            return True
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return name in _UNSAFE_NAMES or (name.startswith("__") and name not in _SAFE_SPECIAL_NAMES)
    return isinstance(node, ast.Set | ast.SetComp)
