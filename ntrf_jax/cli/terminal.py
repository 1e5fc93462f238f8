"""Tables, messages and progress bars."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from ntrf_jax.experiments.summary import mean_and_spread
from ntrf_jax.progress import Progress


def _console(*, stderr: bool = False) -> Console:
    # Users' text must not be read as markup, and a log file has no width to fit.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def _inert(value: object) -> str:
    """Spell out control characters, so that users' text cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(value))


def say(text: str) -> None:
    """Print a line."""
    _console().print(_inert(text), soft_wrap=True)


def show_preparation(data: Mapping[str, Any]) -> None:
    """Say what was done with the rows and with each column."""
    say("Preparation:" + "".join(f"\n  {note}" for note in (*data["notes"], data["preprocessing"])))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a titled table."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(_inert, row))
    say(f"\n{title}")
    _console().print(table)


def with_spread(values: ArrayLike, style: str = ".4g") -> str:
    """Format repeats as their mean, and their standard deviation if they differ."""
    mean, spread = mean_and_spread(values)
    if not spread > 1e-9 * abs(mean):
        return f"{mean:{style}}"
    shown = f"{spread:{style if '%' in style else '#.2g'}}".rstrip(".")
    return f"{mean:{style}} ± {shown}"


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show the current stage on standard error, with the time it has left."""
    console = _console(stderr=True)
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    times = bars.TaskProgressColumn(), bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(
        *columns,
        *times,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as display:
        task, logged = display.add_task(""), set()

        def report(stage: str, done: float, total: float) -> None:
            if stage != display.tasks[0].description or done < display.tasks[0].completed:
                display.reset(task, description=stage)
            display.update(task, completed=done, total=total)
            if not console.is_terminal and stage not in logged:
                logged.add(stage)
                console.print(stage)

        yield report
