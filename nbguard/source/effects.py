"""What running a piece of code may do besides giving its value, also inside the user's functions that it names."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

from .calls import called
from .code import Code
from .flow import aliases, writes
from .names import Definition
from .program import Program, is_called
from .settings import key_of

_GENERATORS = r"numpy\.random\.(?:default_rng|RandomState|Generator)|random\.Random|torch\.Generator"
_DRAWS = re.compile(
    r"(?:numpy\.)?random\.\w+|torch\.(?:rand\w*|normal|bernoulli|multinomial|nn\.(?:init\.\w+|[A-Z]\w+))"
    r"|.*\.(?:sample|shuffle|dropout|get_worker_info|from_pretrained|from_config|random_split|train_test_split)"
)
_DRAWS_WHEN_CALLED = re.compile(r"albumentations\..*|.*\.(?:Random\w+|ColorJitter|\w*Augment\w*|Dropout\w*)")
_OF_THE_PROCESS = re.compile(
    r"\w*(?:device|ordinal|rank|world_size|process_index)\w*|getpid|current_process|get_worker_info|cuda|to|getenv"
    r"|environ|Accelerator|PartialState|\w*Distributed\w*|\w*Loader|barrier|rendezvous|all_\w+|broadcast\w*|Trainer"
    r"|open|connect|File"  # forks that share a descriptor also share its position
    r"|recv\w*|get_nowait|acquire|wait|uuid\d|mk[sd]temp|\w*Temporary\w+"
)
_OF_THE_RUNTIME = re.compile(
    r"(?:torch_xla|xm|xr|torch\.distributed|torch\.cuda|accelerate|deepspeed|jax|tensorflow)\..*"
)
_CLOCKS = re.compile(r"time|time_ns|perf_counter|monotonic|now")
_WORKS_ANYWHERE = re.compile(r".*\.MpSerialExecutor\(\)\.run")
_ON_THE_HOST = re.compile(r"""["']cpu["']|torch\.(?:b?float\d*|half|double|long|u?int\d*|bool)""")
_LIGHT = re.compile(
    r"print|len|range|int|float|str|round|min|max|sum|mean|item|any|all|format|sleep|time|perf_counter|start|join"
    r"|acquire|release|wait|barrier|sync|mark_step|flush|close|get_context|Process"
)
_IMPORT_OR_MAGIC = ast.Import | ast.ImportFrom | ast.Pass  # the parser makes a magic `pass`


def draws_random(program: Program, code: Code[ast.AST]) -> bool:
    """Whether it may use a generator that outlives it, so that its result depends on when and where it runs."""
    for body in program.reached_from(code):
        made_earlier = isinstance(body.node, ast.expr) and body != code and not code.holds(body)
        for call in body.under(ast.Call):
            name = program.callee(call)
            if not re.match(_GENERATORS, name) and _DRAWS_WHEN_CALLED.fullmatch(name):
                return True
            if not made_earlier and _is_a_draw(program, call, name):
                return True
    return False


def _is_a_draw(program: Program, call: Code[ast.Call], name: str) -> bool:
    if re.fullmatch(_GENERATORS, name):
        return not (call.node.args or call.node.keywords)
    if re.fullmatch(rf"(?:{_GENERATORS})\(\)\.\w+", name):  # and not a method of what it once drew
        made = program.value_of(call.receiver) if call.receiver else call
        return made.function != call.function or (made.function is None and not call.holds(made))
    return bool(_DRAWS.fullmatch(name)) and not call.argument("random_state")


def changes_globals(program: Program, code: Code[ast.AST]) -> bool:
    """Whether running it may leave a global other than it was, for the next run in the same process to find."""
    bodies = list(program.reached_from(code, values=False))
    if any(body.under(ast.Global) for body in bodies):
        return True
    for name in (name for body in bodies for name in body.under(ast.Name)):
        if any(isinstance(each.node, ast.Name) and each.function is None for each in program.bindings(name)):
            places = aliases(program, name)
            if places is None or any(writes(place) and body.holds(place) for place in places for body in bodies):
                return True
    return False


def depends_on_process(program: Program, code: Code[ast.AST], but: Collection[Code[ast.AST]] = ()) -> bool:
    """Whether it may ask for the rank or the time, touch a device, wait for other ranks, or keep a file open."""
    for body in run_at_once(program, code):
        for part in (*body.under(ast.Attribute), *body.under(ast.Call)):
            if any(each.holds(part) or (is_called(each) and each.parent == part) for each in but):
                continue
            if isinstance(part.node, ast.Call) and _call_depends_on_process(program, part.at(part.node)):
                return True
            is_field = not is_called(part) and _OF_THE_PROCESS.fullmatch(key_of(part.node) or "")
            if is_field and not _is_own_field(program, part):
                return True
    return False


def _only_times(program: Program, reading: Code[ast.AST], depth: int = 2) -> bool:
    """Whether a reading of the clock goes no further than a message."""
    match reading.statement.node:
        case ast.Expr(ast.Call() as call):
            return bool(re.search(r"(?:print|info|debug)$", called(call)))
        case ast.Assign([ast.Name() as name]) if depth and len(reading.statement.under(ast.Call)) <= 1:
            return all(_only_times(program, each, depth - 1) for each in program.reads(reading.at(name)))
    return False


def _call_depends_on_process(program: Program, call: Code[ast.Call]) -> bool:
    callee, written = program.callee(call), called(call.node)
    if _WORKS_ANYWHERE.fullmatch(callee) or functions_of(program, call):
        return False
    name = (written if callee == "?" else callee).rpartition(".")[2]
    targets = [call.at(given.value) for given in call.node.keywords if re.match("device|map_location", given.arg or "")]
    targets += map(call.at, call.node.args * (name == "to"))
    if not all(_ON_THE_HOST.fullmatch(target.text) for target in targets):
        return True
    if _CLOCKS.fullmatch(name):
        return not _only_times(program, call)
    if name == "open":
        return not _is_read_at_once(call)
    takes_next = name == "get" and not call.node.args  # from a queue
    is_listed = _OF_THE_PROCESS.fullmatch(name) and name != "to"
    return bool(takes_next or is_listed or _OF_THE_RUNTIME.fullmatch(written if callee[0] == "?" else callee))


def _is_read_at_once(file: Code[ast.Call]) -> bool:
    match file.parent.node:
        case ast.withitem() | ast.comprehension() | ast.For() | ast.Attribute():
            return True
        case ast.Call() as call:
            return bool(re.fullmatch(r"\w*load|read\w+|list|set|(?:as)?array", called(call).rpartition(".")[2]))
    return False


def functions_of(program: Program, call: Code[ast.Call]) -> list[Code[Definition]]:
    """The user's definitions that a call may go to. `model.train()` is not the notebook's `def train`."""
    return _named(program, call.at(call.node.func))


def _named(program: Program, code: Code[ast.expr]) -> list[Code[Definition]]:
    found = program.definitions(code)
    if isinstance(code.node, ast.Attribute):
        owner = program.qualified(code.at(code.node.value))
        methods = [each for each in found if isinstance(each.parent.node, ast.ClassDef)]
        return methods if owner.startswith("?") else [each for each in found if not each.script.in_kernel]
    return found


def _is_own_field(program: Program, attribute: Code[ast.AST]) -> bool:
    return program.qualified(attribute).startswith("?") and bool(program.bindings(attribute))


def run_at_once(program: Program, code: Code[ast.AST]) -> list[Code[ast.AST]]:
    """As `reached_from`, but of a class only what making an instance runs."""
    return program.remembered(_run_at_once, code)


def _run_at_once(program: Program, code: Code[ast.AST]) -> Iterator[Code[ast.AST]]:
    waiting, seen = [code], {code}
    while waiting:
        body = waiting.pop()
        if isinstance(body.node, ast.ClassDef):
            later = (n for n in body.node.body if getattr(n, "name", "__init__") in ("__init__", "__post_init__"))
            found: list[Code[ast.AST]] = [body.at(node) for node in (*body.node.bases, *later)]
        else:
            yield body
            names = (*body.under(ast.Name), *body.under(ast.Attribute))
            found = [definition for name in names for definition in _named(program, name)]
        waiting += [each for each in dict.fromkeys(found) if each not in seen]
        seen.update(found)


def is_light_call(program: Program, call: Code[ast.Call]) -> bool:
    is_users = program.definitions(call.at(call.node.func))
    along_axis = call.argument("axis") or call.argument("dim")
    return bool(_LIGHT.fullmatch(called(call.node).rpartition(".")[2])) and not (is_users or along_axis)


def is_number(program: Program, code: Code[ast.expr]) -> bool:
    """Whether it is plainly one, or a string."""
    value = program.value_of(code)
    match value.node:
        case ast.Constant() | ast.JoinedStr() | ast.Subscript(ast.Attribute(attr="shape")):
            return True
        case ast.BinOp(left, _, right):
            return is_number(program, value.at(left)) and is_number(program, value.at(right))
        case ast.Call() as call:
            return called(call).rpartition(".")[2] in ("len", "int", "float", "item", "size", "numel")
    return False


def is_light(program: Program, code: Code[ast.AST]) -> bool:
    """Whether it can take no memory to speak of: it prints, waits, or reduces an array to a number."""
    for part in code.under(ast.expr):
        match part.node:
            case ast.Call() if not is_light_call(program, part.at(part.node)):
                return False
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right, *_]):
                sides = (part.at(side) for side in (left, right) if not isinstance(side, ast.Call | ast.BinOp))
                if not all(is_number(program, side) for side in sides):
                    return False
    return not any(isinstance(node, _IMPORT_OR_MAGIC) for node in ast.walk(code.node))
