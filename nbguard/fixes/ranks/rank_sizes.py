"""How much a job of several ranks needs once every rank has finished loading, as it is and after each fix."""

from __future__ import annotations

from ...diagnosis.facts import Outcome
from ...trace.labels import WEIGHTS
from ..run_facts import RunFacts

_TRAINS = r"backward|optimizer_step|\w+\.train|fit"


class RankSizes:
    """A death interrupts loading, so the peak says little: these sizes come from whole copies only."""

    def __init__(self, run: RunFacts) -> None:
        self.run = run
        finding, workers = run.finding, run.involved
        self.xla = run.on_xla
        self.device_is_host = self.xla and str(run.settings.get("env.PJRT_DEVICE")).upper() == "CPU"
        # torchrun and its like start interpreters, which have no parent to inherit a model from.
        self.launched = any(
            w.identity.start_method is None and w.parent and w.command != w.parent.command for w in workers
        )
        self.trains = bool(run.find(_TRAINS))
        on_device = run.program.has("cuda", "to") and not self.xla and bool(run.timeline and run.timeline.devices)
        self.trains_on_host = self.trains and not on_device and (self.device_is_host or not self.xla)
        self.model_bytes = run.number("model.bytes")
        # A small model beside a large table is not the copy.
        if (
            run.holder
            and run.holder.parts.get(WEIGHTS, 0) < run.holder.bytes / 2
            and run.holder.bytes > (self.model_bytes or 0) / 2
        ):
            self.model_bytes = None
        if finding.each_bytes and (self.model_bytes or 0) * (3 if self.xla else 1.5) < finding.each_bytes:
            self.model_bytes = None
        self.mapped = bool(self.model_bytes) and not run.older("transformers", 5)
        self.copy_bytes = self.model_bytes or (finding.each_bytes if finding.complete else None)
        held = run.held_at_peak(workers)
        self.base_bytes = run.peak_bytes - sum(held)
        self.largest_bytes = max([*held, 0])
        # What a rank holds besides its copy: an interpreter's own pages, imports, a device runtime.
        self.overhead_bytes = max(0, sum(held) - finding.bytes) // max(1, len(held))

    @property
    def is_a_model(self) -> bool:
        holder = self.run.holder
        return bool(self.model_bytes or (holder and holder.parts.get(WEIGHTS, 0) > holder.bytes / 2))

    def _total(self, ranks: int, per_rank: float, once: float = 0) -> int | None:
        """The peak with `per_rank` copies in each rank and `once` more overall."""
        unseen = (
            self.trains_on_host and self.run.diagnosis.outcome is not Outcome.COMPLETED
        )  # gradients and optimizer state
        if not self.copy_bytes or unseen or not self.largest_bytes:
            return None
        copies = ranks * per_rank + once
        return self.run.predict(self.base_bytes + ranks * self.overhead_bytes + copies * self.copy_bytes)

    def _on_host(self, weights: float, sent: float) -> float:
        """Copies in a rank that holds `weights` privately and sends `sent` to its device, both as shares of one.

        XLA stages each tensor before sending it. In the worst case, one embedding, that is as much again.
        """
        if not self.xla:
            return weights
        return max(weights, sent * self.device_is_host) + sent

    def with_ranks(self, ranks: int) -> int | None:
        measured = (self.largest_bytes - self.overhead_bytes) / (self.copy_bytes or 1)
        return self._total(ranks, max(measured, self._on_host(not (self.xla and self.mapped), 1)))

    def fitting_ranks(self, guess: int) -> int:
        """How many would fit. The death cut the copies short, so without a whole one it is at most the guess."""
        run = self.run
        if self.with_ranks(1):
            counts = range(run.ranks - 1, 0, -1)
            return next((n for n in counts if (self.with_ranks(n) or 0) <= 0.9 * (run.limit_bytes or 0)), 1)
        if self.largest_bytes:
            guess = min(guess, run.room_bytes // (2 * self.largest_bytes))  # each may grow as much again
        return max(1, guess)

    def shared(self, wrapped: bool) -> int | None:
        if not (self.xla and (wrapped or self.model_bytes)):
            return self._total(self.run.ranks, self.trains_on_host, 1)
        staging = 1 if wrapped else self.run.ranks
        return self._total(self.run.ranks, self.device_is_host, staging + (not self.mapped))

    def in_bfloat16(self) -> int | None:
        return self._total(self.run.ranks, self._on_host(0.5, 0.5))

    def cast_on_transfer(self) -> int | None:
        return self._total(self.run.ranks, self._on_host(not self.mapped, 0.5))


def saved_by_fewer(run: RunFacts, count: int, of: int) -> int:
    """What goes with the workers that no longer run."""
    return run.finding.bytes * (of - count) // of
