"""What `%guard fix` shows: the fix, its diff, and what to run in which order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..blanking.code import blank_code
from ..trace.privacy import printable
from . import diffs, text
from .chosen_fix import NO_EDIT, ChosenFix
from .diffs import Change
from .markup import Shown, render

_TELLS_CELLS_APART = re.compile(r"%%writefile|(?!%%)\s*[^\s#]")


class Delivery(Enum):
    """How a rewritten cell reaches the user."""

    ADDED = auto()  # it is the next input
    ADDED_BEFORE = auto()  # by an earlier run of this same cell
    FOLLOWS = auto()  # it is added once the one before has run
    SAVED = auto()  # the notebook has it
    RAN = auto()  # in this kernel
    UNATTENDED = auto()  # nobody is there to take it
    WITHHELD = auto()  # a cell of this fix cannot be made


@dataclass
class Stop:
    """A cell that the user has to run: a rewritten one, or the unchanged one that failed."""

    label: str
    before: str
    position: int | None  # among the saved notebook's code cells
    change: Change | None = None
    rewritten: str | None = None  # None where the cell as it is now cannot be made to take the edit
    delivery: Delivery = Delivery.WITHHELD

    @property
    def name(self) -> str:
        """An execution count means little after a restart, so one of the cell's first lines comes with it."""
        lines = [line for line in blank_code(self.before).split("\n") if _TELLS_CELLS_APART.match(line)]
        return f"{self.label} (`{text.one_line(lines[0], 48).replace('`', ' ')}`)" if lines else self.label

    @property
    def is_new(self) -> bool:
        return self.change is not None and self.change.is_new

    @property
    def can_be_shown(self) -> bool:
        """Whether the rewritten cell has no string or comment of the user's."""
        return bool(self.change and self.rewritten and self.change.blanked(self.rewritten) == self.rewritten)


_STEPS = {
    Delivery.ADDED: "Run the new cell {below}{instead}.",
    Delivery.ADDED_BEFORE: "Run the new cell that was added below this one{instead}. "
    "If it is gone, run `%guard fix` in another cell.",
    Delivery.FOLLOWS: "Run the next new cell{instead}. It appears once the one before has run.",
    Delivery.SAVED: "Run the new cell{instead}. The notebook has it already.",
    Delivery.RAN: "The new cell has run in this kernel{instead}.",
    Delivery.UNATTENDED: "Run the rewritten cell{instead}. Batch runners add no cells.",
}


class FixPage(Shown):
    def __init__(self, fix: ChosenFix, stops: Sequence[Stop], restarted: bool, in_terminal: bool, basis: str) -> None:
        """`basis` says which text the new cells were made from."""
        self._basis = basis
        self._fix, self._stops, self._restarted, self._in_terminal = fix, stops, restarted, in_terminal

    @property
    def _obstacle(self) -> str:
        if not self._fix.changes:
            return f"{NO_EDIT} {self._fix.alternative}".strip()
        lost = [stop.label for stop in self._stops if stop.change and stop.rewritten is None]
        if not lost:
            return ""
        return (
            f"No cell is offered, since the edit cannot be made to {' and '.join(lost)} as it is now: the cell has "
            "changed since the run, or the run has only a part of it. Unless you have made the change, make it by hand."
        )

    def _file_steps(self) -> Iterator[str]:
        if files := [change.label for change in self._fix.changes if change.is_file]:
            command = f"nbguard fix {self._fix.argument} -n {self._fix.number}"
            yield f"Change {' and '.join(files)} as shown. nbguard writes no file; `{command}` prints a patch."
        if any(label.startswith("/") for label in files):
            yield "If this kernel has imported the old module, restart it."

    def _cell_step(self, stop: Stop) -> str:
        if stop.change is None:
            return f"Run {stop.name} again, as it is."
        if stop.delivery is Delivery.WITHHELD:
            return "Run the new code." if stop.change.is_new else f"Change {stop.name} as shown, and run it."
        instead = "" if stop.change.is_new else f", in place of {stop.name}"
        return _STEPS[stop.delivery].format(below="at the prompt" if self._in_terminal else "below", instead=instead)

    def _lead_up(self, previous: Stop | None, stop: Stop) -> Iterator[str]:
        """The unchanged cells that come before this one."""
        if previous is None:
            begun = any(each.delivery is Delivery.RAN for each in self._stops)
            if self._restarted and stop.position != 0 and not begun:
                yield f"The kernel has restarted since, so run the cells above {stop.label} again."
        elif previous.position is None or stop.position is None:
            yield f"If cells lie between {previous.label} and {stop.label}, run them."
        elif (count := stop.position - previous.position - 1) > 0:
            yield f"Run the {f'{count} cells' if count > 1 else 'cell'} between {previous.label} and {stop.label}."

    @property
    def _steps(self) -> list[str]:
        steps, previous = list(self._file_steps()), None
        for index, stop in enumerate(self._stops):
            cell = next((each for each in self._stops[index:] if not each.is_new), previous)
            if cell and cell is not previous:
                steps += self._lead_up(previous, cell)
                previous = cell
            steps.append(self._cell_step(stop))
        return steps + ["Run the program again."] * (bool(steps) and previous is None)

    @property
    def _closing(self) -> str:
        offered = [stop for stop in self._stops if stop.change]
        if self._obstacle or not offered:
            return ""
        if all(stop.is_new for stop in offered):
            return (
                ""
                if self._in_terminal
                else "Nothing was run. Before Run All, move the new cell to just above the one that failed."
            )
        if self._in_terminal:
            return self._basis
        each = "each" if len(offered) > 1 else "the"
        reminder = f"Before Run All, put {each} new cell in place of the old one."
        return f"{self._basis} Nothing was run or overwritten. {reminder}"

    @property
    def _copies(self) -> list[Stop]:
        """For a front end that takes no cell. An output is easily published, so none shows the user's strings."""
        cells = [stop for stop in self._stops if stop.change and not stop.is_new and stop.can_be_shown]
        return [stop for stop in cells if stop.delivery is not Delivery.WITHHELD]

    def to_text(self) -> str:
        fix, diff = self._fix, [line for change in self._fix.changes for line in diffs.text_lines(change)]
        above = [fix.title, *text.advice_words(fix.report, fix.advice, ""), ""]
        below = [] if diff else text.example(fix.advice)
        below += ["", *text.wrap(self._obstacle)] if self._obstacle else []
        below += [""] + [line for n, step in enumerate(self._steps, 1) for line in text.wrap(step, f"{n}. ")]
        below += text.wrap(self._closing)
        for stop in self._copies:
            if stop.delivery is Delivery.UNATTENDED:
                below += ["", f"All of {stop.label}, rewritten:", stop.rewritten or ""]
        painted = map(diffs.coloured, printable("\n".join(diff)).splitlines())
        return "\n".join([*map(printable, above), *painted, *map(printable, below)]).replace("\n\n\n", "\n\n").rstrip()

    def _repr_html_(self) -> str:
        parts: dict[str, object] = {
            "obstacle": self._obstacle,
            "steps": self._steps,
            "closing": self._closing,
            "copies": self._copies,
        }
        parts["example"] = diffs.shown_code(self._fix.advice)
        return render("fix.html", fix=self._fix, **parts)
