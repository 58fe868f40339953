"""Recipes for an accelerator's own memory, in the terms of the framework that ran out of it."""

from __future__ import annotations

from ...diagnosis.facts import Cause
from ...trace.frames import COPYING, EVALUATION, MODEL
from ..examples import Examples
from ..frameworks import Framework, device_stack, failed_phase, is_named
from ..rule import Fix, Rank, Rule
from ..run_facts import RunFacts
from .jax_steps import GRADIENTS, step_took_it

_RECOMPUTING = {
    "torch": "gradient_checkpointing=True in TrainingArguments, or a Hugging Face model's "
    "gradient_checkpointing_enable()",
    "xla": "wrap each block with torch_xla.distributed.fsdp.checkpoint_module(block), whose barriers XLA needs",
    "jax": "wrap each block in jax.checkpoint, or Flax's remat",
    "keras": 'make the layers under `with keras.RematScope(mode="full")`',
    "tensorflow": "call each block, once built, through tf.recompute_grad. Dropout there needs a fixed seed",
    "tpu": "torch_xla's checkpoint_module, jax.checkpoint or keras.RematScope",
}
_RECOMPUTES = (
    *("gradient_checkpointing", "gradient_checkpointing_enable", "activation_checkpointing", "checkpoint_module"),
    *("xla_fsdp_grad_ckpt", "remat", "RematScope", "recompute_grad"),
)
_SHARDING = {
    "torch": "FSDP does that, as with `accelerate launch --use_fsdp`",
    "xla": "run one process with xr.use_spmd() and SpmdFullyShardedDataParallel, or xla_fsdp_v2 in a Trainer's "
    "fsdp_config",
    "jax": "use jax.device_put with a NamedSharding. Otherwise JAX uses only the first",
    "tpu": "use SPMD in torch_xla, a NamedSharding in JAX, or ModelParallel in Keras",
}
_SHARDS = ("FullyShardedDataParallel", "XlaFullyShardedDataParallel", "NamedSharding", "shard_map", "pmap", "Mesh")


def _keeps_activations(run: RunFacts) -> Fix | None:
    if run.program.has(*_RECOMPUTES) or run.program.calls(r"(?:jax|flax|torch_xla)\.(?:.*\.)?checkpoint"):
        return None
    if run.diagnosis.cause is not Cause.DEVICE_OOM:
        return Fix({"how": _RECOMPUTING["jax"]}) if step_took_it(run) else None
    stack, phase = device_stack(run), failed_phase(run)
    if phase in (MODEL, EVALUATION) or (stack == "jax" and (phase == COPYING or not _may_train(run))):
        return None
    if stack == "keras" and is_named(run, Framework.TENSORFLOW):
        stack = "tensorflow"  # there, RematScope makes fit() raise: Keras 3.16, TensorFlow 2.22
    if stack == "keras" and (not is_named(run, Framework.JAX) or run.older("keras", 3, 9)):
        return None
    return Fix({"how": _RECOMPUTING[stack]})


def _may_train(run: RunFacts) -> bool:
    return run.timeline is None or bool(run.find(GRADIENTS))


def _uses_one_device(run: RunFacts) -> Fix | None:
    stack = device_stack(run)
    if stack not in _SHARDING or run.fsdp or run.uses("deepspeed") or run.program.has(*_SHARDS):
        return None
    devices = run.tpu.chips if run.tpu else len(run.timeline.devices) if run.timeline else None
    return None if stack == "jax" and devices == 1 else Fix({"how": _SHARDING[stack]})


def _logged(**words: str) -> list[Examples]:
    logs = {
        "torch": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "tpu": "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 21G of 15G hbm.",
    }
    return [Examples(is_log=True, recipes={logs[stack]: piece for stack, piece in words.items()})]


RULES = [
    Rule(
        "recompute-activations",
        evidence="Training fills the device, or the host under JAX's CPU backend",
        find=_keeps_activations,
        causes=[Cause.DEVICE_OOM, Cause.HOST_OOM],
        text="Recompute activations in the backward pass instead of keeping them: {how}.",
        cost="Each step computes the forward pass twice.",
        examples=_logged(torch="gradient_checkpointing=True", tpu="jax.checkpoint"),
    ),
    Rule(
        "shard-the-model",
        evidence="A model that is not sharded fills the device",
        find=_uses_one_device,
        causes=[Cause.DEVICE_OOM],
        rank=Rank.LATER,
        changes_results=True,
        text="Shard the model and its optimizer over several devices: {how}.",
        cost="The global batch may differ, and sums are rounded in another order.",
        examples=_logged(tpu="SPMD"),
    ),
]
