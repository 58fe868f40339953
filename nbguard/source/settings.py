"""Reads and changes the values that a notebook keeps as settings, as in `FLAGS["folds"]` or `CFG.folds`."""

from __future__ import annotations

import ast

from .calls import called
from .code import Change, Changes, Code
from .program import MAX_DEPTH, Program, assigned_value
from .script import Edit

_TABLES = ("dict", "Namespace", "SimpleNamespace", "EasyDict", "Munch")


def key_of(node: ast.AST) -> str | None:
    """`lr` in `flags["lr"]` and in `flags.lr`."""
    match node:
        case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(str(key))):
            return str(key)
    return None


def _given_for(program: Program, key: str) -> list[Code[ast.expr] | None]:
    """Each value that any table gets under that key. None stands for one that cannot be told."""
    found: list[Code[ast.expr] | None] = []
    for tree in (Code(script, script.tree) for script in program.scripts if program.has_run(script)):
        for table in tree.under(ast.Dict):
            pairs = zip(table.node.keys, table.node.values, strict=True)
            found += [tree.at(value) for name, value in pairs if getattr(name, "value", None) == key]
        for given in (each for each in tree.under(ast.keyword) if each.node.arg == key):
            found += [tree.at(given.node.value)] * (called(given.parent.node).rpartition(".")[2] in _TABLES)
        stored = (each for each in tree.under(ast.Subscript) if isinstance(each.node.ctx, ast.Store))
        found += [assigned_value(each) for each in stored if key_of(each.node) == key]
    fields = [each for each in program.named(key) if isinstance(each.parent.parent.node, ast.ClassDef)]
    for each in (*fields, *program.named(f".{key}")):
        if isinstance(getattr(each.node, "ctx", None), ast.Store) and program.has_run(each.script):
            found.append(assigned_value(each))
    return found


def setting(program: Program, code: Code[ast.expr]) -> Code[ast.expr]:
    """Where the value is written down, if that is one place. Otherwise the code itself."""
    for _ in range(MAX_DEPTH):
        code = program.value_of(code)
        given = _given_for(program, key) if (key := key_of(code.node)) else []
        given = [each for each in given if each is None or key_of(each.node) != key]  # `self.lr = flags.lr`
        if len(given) != 1 or given[0] is None:
            break
        code = given[0]
    return code


def setting_value(program: Program, code: Code[ast.expr]) -> object:
    """None if it is not a literal."""
    return program.constant(setting(program, code))


def whole_number(program: Program, code: Code[ast.expr] | None) -> int | None:
    value = setting_value(program, code) if code else None
    return value if type(value) is int else None


def where_kept(program: Program, given: Code[ast.expr]) -> Code[ast.expr]:
    """The literal that an argument stands for, if only arguments of that name read it. Otherwise the argument."""
    if key := key_of(given.node):
        values = _given_for(program, key)
        readers: list[Code[ast.AST]] = [
            each
            for each in program.everywhere(ast.expr)
            if key_of(each.node) == key and isinstance(getattr(each.node, "ctx", None), ast.Load)
        ]
    else:
        values, readers = [assigned_value(each) for each in program.bindings(given)], program.reads(given)
    names = {getattr(each.parent.node, "arg", None) for each in readers}
    is_its_own = readers == [given] or (len(names) == 1 and None not in names)
    if len(values) == 1 and values[0] and isinstance(values[0].node, ast.Constant) and is_its_own:
        return values[0]
    return given


def with_setting(program: Program, call: Code[ast.Call], name: str, value: int, position: int | None = None) -> Changes:
    """Set a call's argument where the user keeps it: in the call, in a constant, or in the `**settings` it is given."""
    if given := call.argument(name, position):
        return where_kept(program, given).swap(str(value))
    spread = [call.at(each.value) for each in call.node.keywords if each.arg is None]
    if len(spread) == 1 and len(program.reads(spread[0])) <= 1:
        return with_entry(program, spread[0], name, value)
    return call.with_argument(name, position, str(value))


def with_entry(program: Program, settings: Code[ast.expr], name: str, value: int) -> Changes:
    """Set one entry of a dictionary of settings, where that is written out."""
    table = program.value_of(settings)
    match table.node:
        case ast.Call(ast.Name("dict")) as call:
            return table.at(call).with_keywords(**{name: str(value)})
        case ast.Dict(keys, values) if keys and None not in keys:
            given = [item for key, item in zip(keys, values, strict=True) if getattr(key, "value", None) == name]
            if given:
                return table.at(given[-1]).swap(str(value))
            last, end = values[-1], table.script.swap(values[-1], "").end
            if table.script.text[end:].lstrip()[:1] in (",", "}"):  # and not the end of a value's own parentheses
                gap = " " if last.lineno == table.node.lineno else "\n" + table.script.indent(last)
                return [Change(table.script, Edit(end, end, f',{gap}"{name}": {value}'))]
    return settings.swap(f'{{**{settings.operand}, "{name}": {value}}}')


def entry(program: Program, code: Code[ast.expr], name: str, depth: int = 0) -> object:
    """The literal that a call or a dictionary gives under this name, if that is certain."""
    made = program.value_of(code)
    pairs: list[tuple[object, ast.expr]] = []
    match made.node:
        case ast.Call(_, _, keywords):
            pairs = [(given.arg, given.value) for given in keywords]
        case ast.Dict(keys, items):
            pairs = [(key and getattr(key, "value", ""), item) for key, item in zip(keys, items, strict=True)]
    for key, item in reversed(pairs):
        if key == name:
            return setting_value(program, made.at(item))
        if key is None and depth < MAX_DEPTH and (inner := entry(program, made.at(item), name, depth + 1)) is not None:
            return inner
    return None


def passed(program: Program, name: str) -> list[object]:
    """What each keyword argument of that name is given. None stands for what is not a literal."""
    keywords = (each for each in program.everywhere(ast.keyword) if each.node.arg == name)
    return [setting_value(program, each.at(each.node.value)) for each in keywords]
