"""Recipes for what JAX takes to compile a function and to run a step, and how to tell that it did."""

from __future__ import annotations

import ast

from ...diagnosis.facts import Cause, Pattern
from ...diagnosis.patterns.single_allocation import OneStatement
from ...source.code import Code
from ...source.program import Program
from ...trace.frames import COMPILING, COPYING, MODEL
from ...trace.records import Call
from ...units import GIB
from ..evidence import active_loops, is_inside_call, ran_in
from ..examples import Examples
from ..frameworks import device_stack, failed_phase
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts

GRADIENTS = r"grad|value_and_grad"


def compiled_functions(program: Program) -> list[Code[ast.AST]]:
    """The functions that are decorated with jit, or given to it."""
    found: list[Code[ast.AST]] = []
    for mention in (*program.named("jit"), *program.named(".jit")):
        if isinstance(mention.statement.node, ast.FunctionDef):
            found.append(mention.statement)
        elif isinstance(call := mention.parent.node, ast.Call) and call.args:
            found += program.reached_from(mention.at(call.args[0]), values=False)
    return found


def host_phase(run: RunFacts) -> str | None:
    """What JAX was doing, where one of its calls took the host's memory."""
    is_in_jax = run.measured_call("jax.*") or ran_in(run, "/jax/")
    return run.finding.phase if isinstance(run.finding, OneStatement) and is_in_jax and is_inside_call(run) else None


def step_took_it(run: RunFacts) -> bool:
    """Whether a training step on the CPU backend did. It runs in the background, so the blamed line may only wait."""
    if not (isinstance(run.finding, OneStatement) and is_inside_call(run) and run.settings.get("runtime.jax") == "cpu"):
        return False
    others = run.at_blamed(r"(?!jax|builtins|\?|numpy\.(?:as)?array).*|jax\.(?:vmap|hessian|jac\w+)")
    if others or run.measured_call("(?!jax).*") or host_phase(run) in (COMPILING, COPYING):
        return False
    reached = [body for code in (*active_loops(run)[:1], *run.active[:1]) for body in run.program.reached_from(code)]
    return any(body.calls(GRADIENTS) for body in reached)


def _keeps_old_parameters(run: RunFacts) -> Fix | None:
    is_a_step = device_stack(run) == "jax" and failed_phase(run) not in (MODEL, COPYING) and run.find(GRADIENTS)
    is_done = run.program.has("donate_argnums", "donate_argnames")
    return Fix() if is_a_step and compiled_functions(run.program) and not is_done else None


RULES = [
    Rule(
        "smaller-jax-program",
        evidence="JAX takes the memory while it compiles",
        find=lambda run: Fix() if host_phase(run) == COMPILING else None,
        text="Loop in the compiled function with jax.lax.scan, and pass large arrays as arguments: JAX unrolls a "
        "Python loop, and keeps a copy of what the function closes over.",
        condition="every pass has the same shapes",
        examples=[
            Examples(
                finding=OneStatement(Pattern.SINGLE_ALLOCATION, 3 * GIB, phase=COMPILING),
                call=Call("jax", "compile"),
                recipes={"step(x)": "jax.lax.scan"},
            )
        ],
    ),
    Rule(
        "jax-donate",
        evidence="A jitted training step fills the device",
        find=_keeps_old_parameters,
        causes=[Cause.DEVICE_OOM],
        rank=Rank.LATER,
        text="Give the step's jit donate_argnums for the parameters and the optimizer state, so that the new ones "
        "reuse the memory of the old.",
        condition="nothing reads the old ones after the call",
        examples=[
            Examples(
                cause=Cause.DEVICE_OOM,
                pattern=None,
                message="XlaRuntimeError: RESOURCE_EXHAUSTED",
                recipes={"import jax\n@jax.jit\ndef step(p):\n    return jax.grad(loss)(p)\nstep(p)": "donate_argnums"},
            )
        ],
    ),
]
