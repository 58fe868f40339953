"""Which names a piece of code reads, and which it binds."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import lru_cache

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def _names(node: ast.AST, context: type) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)}


def reads(node: ast.AST) -> set[str]:
    return _names(node, ast.Load)


def assigns(node: ast.AST) -> set[str]:
    return _names(node, ast.Store)


def bound_by(node: ast.AST) -> str | None:
    """The name that this node itself assigns, deletes, imports, defines or takes as a parameter."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return None


def binds(node: ast.AST) -> set[str]:
    """In any scope under the node."""
    return {name for child in ast.walk(node) if (name := bound_by(child))}


def imports(node: ast.AST) -> dict[str, str]:
    """The package that each imported name comes from."""
    statements = [child for child in ast.walk(node) if isinstance(child, ast.Import | ast.ImportFrom)]
    return {
        bound_by(alias) or "": (getattr(statement, "module", None) or alias.name).partition(".")[0]
        for statement in statements
        for alias in statement.names
    }


def declared_global(node: ast.AST) -> set[str]:
    return {name for child in ast.walk(node) if isinstance(child, ast.Global) for name in child.names}


def global_reads(node: ast.AST) -> set[str]:
    """As reads, without the locals of functions, and with the names that `+=` and `del` need."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in global_reads(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    if isinstance(node, Function | ast.Lambda):
        names -= assigns(node) | {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
        names = names.union(declared_global(node), *map(global_reads, node.args.defaults))
    return names


@lru_cache(maxsize=2048)
def _locals(scope: ast.AST) -> frozenset[str]:
    names: set[str | None] = set()
    elsewhere: set[str] = set()
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        names.add(bound_by(node := waiting.pop()))
        elsewhere.update(node.names if isinstance(node, ast.Global | ast.Nonlocal) else ())
        waiting += () if isinstance(node, Definition | ast.Lambda | Comprehension) else ast.iter_child_nodes(node)
    return frozenset(filter(None, names - elsewhere))


def scope_of(name: str, node: ast.AST, ancestors: Iterable[ast.AST]) -> ast.AST | None:
    """The function, class or comprehension whose own variable `name` is at that node. None for a global."""
    path = [node]
    for scope in ancestors:
        match scope:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                body = scope.body if isinstance(scope.body, list) else [scope.body]
                inside = path[-1] in body or (isinstance(node, ast.arg) and path[1:] == [scope.args])
            case ast.ClassDef():
                inside = not any(isinstance(inner, Function | ast.Lambda) for inner in path[1:])
            case _:
                inside = isinstance(scope, Comprehension) and scope.generators[0].iter not in path
        if inside and name in _locals(scope):
            return scope
        path.append(scope)
    return None
