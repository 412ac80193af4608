"""Printing. Text from users is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

Item = TypeVar("Item")


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def console() -> Console:
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def say(*lines: str) -> None:
    print("\n".join(map(printable, lines)))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> None:
    """The columns after the first `text_columns` hold figures."""
    table = Table(box=box.SIMPLE_HEAD)
    for i, header in enumerate(headers):
        table.add_column(header, justify="left" if i < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms"


def with_progress(items: Sequence[Item]) -> Iterator[Item]:
    """The bar is drawn between items alone, so that it disturbs no measurement."""
    columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
    errors = Console(stderr=True)
    with Progress(*columns, console=errors, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, description=str(item), completed=done, refresh=True)
            if not errors.is_terminal:
                print(f"[{done + 1}/{len(items)}] {item}", file=sys.stderr)
            yield item
