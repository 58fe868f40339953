"""Reads ranks, steps and settings from training libraries that the user has imported."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from ..trace.privacy import allowed_environment

if TYPE_CHECKING:
    from .probe import Probe

_VERSIONED = ("torch", "torch_xla", "transformers", "accelerate", "deepspeed", "datasets", "numpy", "pandas")
_RANK_VARIABLES = ("RANK", "PJRT_LOCAL_PROCESS_RANK", "XRT_SHARD_ORDINAL", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")
_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "PJRT_LOCAL_PROCESS_COUNT", "OMPI_COMM_WORLD_LOCAL_SIZE")
_TRAINER_ARGUMENTS = (
    "per_device_train_batch_size per_device_eval_batch_size eval_accumulation_steps batch_eval_metrics"
    " dataloader_num_workers bf16 optim save_only_model fsdp"
)


def _attribute(module: str, name: str) -> Any:
    """Never through getattr, which makes a lazy module import."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _from_environment(names: tuple[str, ...]) -> int | None:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)


def rank() -> tuple[int | None, int | None]:
    """This process's rank, and the number of ranks on its host."""
    group = getattr(_attribute("torch.distributed.distributed_c10d", "_world"), "default_pg", None)
    return group.rank() if group else _from_environment(_RANK_VARIABLES), _from_environment(_COUNT_VARIABLES)


def versions_and_environment() -> dict[str, object]:
    values: dict[str, object] = {f"env.{name}": value for name, value in allowed_environment(os.environ).items()}
    values["version.python"] = sys.version.split()[0]
    for name in _VERSIONED:
        # transformers is a lazy module, which keeps its version aside until somebody asks for it.
        if version := _attribute(name, "__version__") or (_attribute(name, "_objects") or {}).get("__version__"):
            values[f"version.{name}"] = str(version)
    return values


def xla_compiles() -> int | None:
    native = _attribute("torch_xla", "_XLAC")
    if native is None or not native._xla_runtime_is_initialized():
        return None
    return int(native._xla_counter_value("UncachedCompile") or 0)


def watch_trainer(probe: Probe, handler: type) -> None:
    """Every Trainer's callbacks go through this method, also those of one built before the cell."""

    def on_event(self: object, event: str, args: Any, state: Any, control: Any, **_: object) -> None:
        if event == "on_train_begin":
            values = {name: getattr(args, name, None) for name in _TRAINER_ARGUMENTS.split()}
            probe.note({f"trainer.{name}": getattr(value, "value", value) for name, value in values.items()})
        elif event == "on_step_end":
            probe.sampler.step = state.global_step, state.max_steps
            # Ranks that stopped at different steps would hang in the checkpoint's collectives.
            if probe.stop_trainer and args.world_size == 1:
                control.should_save = control.should_training_stop = True
                probe.stop_trainer = False
                probe.stopped_at_step = state.global_step
                probe.spool.write("rescue", how="trainer")

    probe.patches.observe(handler, "call_event", on_event, after=True)


def _note_model(probe: Probe, model: Any) -> None:
    parameters = list(model.parameters())
    counts = [getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters]  # ZeRO-3 shards them
    size_bytes = sum(count * parameter.element_size() for count, parameter in zip(counts, parameters, strict=True))
    tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False) and model.get_output_embeddings()
    if tied and tied.weight is not model.get_input_embeddings().weight:  # not tied yet
        counts.append(-tied.weight.numel())
        size_bytes -= tied.weight.numel() * tied.weight.element_size()
    dtype = str(parameters[0].dtype).removeprefix("torch.")
    values = {"params": sum(counts), "bytes": size_bytes, "dtype": dtype, "class": type(model).__name__}
    probe.note({f"model.{name}": value for name, value in values.items()})


def watch_models(probe: Probe, pretrained: type) -> None:
    """A model's size is known here, before its weights are read, so it is known even if loading is killed."""
    probe.patches.observe(pretrained, "post_init", lambda model: _note_model(probe, model))


def watch_loaders(probe: Probe, loader_class: type) -> None:
    def on_iteration(loader: Any) -> None:
        values = {"workers": loader.num_workers, "batch_size": loader.batch_size, "prefetch": loader.prefetch_factor}
        probe.note({f"loader.{name}": value for name, value in values.items()})
        if type(loader.sampler).__name__ != "_InfiniteConstantSampler":
            probe.note({"loader.rows": len(loader.dataset)})

    probe.patches.observe(loader_class, "_get_iterator", on_iteration)


def watch_deepspeed(probe: Probe, engine_class: type) -> None:
    def on_model(engine: Any, model: Any) -> None:
        zero = engine._config.zero_config
        optimizer, parameters = zero.offload_optimizer, zero.offload_param
        layers = (sum(getattr(p, "ds_numel", p.numel()) for p in m.parameters(recurse=False)) for m in model.modules())
        values = {
            "stage": int(zero.stage),
            "offload_optimizer": optimizer and getattr(optimizer.device, "value", optimizer.device),
            "offload_param": parameters and getattr(parameters.device, "value", parameters.device),
            "pin_memory": optimizer and optimizer.pin_memory,
            "world_size": engine._config.world_size,
            "largest_layer": max(layers),
            "zero_init": any(hasattr(parameter, "ds_id") for parameter in model.parameters()),
        }
        probe.note({f"deepspeed.{name}": None if value == "none" else value for name, value in values.items()})
        _note_model(probe, model)
        probe.note_holders(vars(sys.modules["__main__"]))
        if engine.training_data is not None:
            probe.note({"loader.rows": len(engine.training_data)})

    probe.patches.observe(engine_class, "_configure_distributed_model", on_model)


def watch_fsdp1(probe: Probe, wrapper: type) -> None:
    def on_wrap(self: Any, *_: object, **__: object) -> None:
        probe.note({"fsdp.version": 1, "fsdp.offload": self.cpu_offload.offload_params})

    def on_type(module: object, state_dict_type: Any, *_: object, **__: object) -> None:
        probe.note({"fsdp.state_dict": "full" if "FULL" in state_dict_type.name else "sharded"})

    probe.patches.observe(wrapper, "__init__", on_wrap, after=True)
    probe.patches.observe(wrapper, "set_state_dict_type", on_type)


def watch_fsdp2(probe: Probe, group_class: type) -> None:
    def on_group(self: Any, *_: object, **__: object) -> None:
        offload = type(self.offload_policy).__name__ == "CPUOffloadPolicy"
        if probe.note({"fsdp.version": 2, "fsdp.offload": offload}):
            probe.note_holders(vars(sys.modules["__main__"]))

    probe.patches.observe(group_class, "__init__", on_group, after=True)


def watch_state_dicts(probe: Probe, options_class: type) -> None:
    def on_options(self: Any, *_: object, **__: object) -> None:
        probe.note({"fsdp.state_dict": "full" if self.full_state_dict else "sharded"})

    probe.patches.observe(options_class, "__init__", on_options, after=True)
