"""Render tables of text for a console or a notebook."""

import html
from collections.abc import Sequence
from typing import Self

type Table = Sequence[Sequence[str]]  # with more than two columns, its first row is a header


class Summary(str):
    """Text that a console shows without quotes, and a notebook as tables."""

    tables: list[Table]
    __repr__ = str.__str__

    @classmethod
    def from_tables(cls, tables: list[Table]) -> Self:
        summary = cls("\n\n".join(map(_render_text, tables)))
        summary.tables = tables
        return summary

    def _repr_html_(self) -> str:
        return "\n".join(map(_render_html, self.tables))


def _escape_control_characters(cell: str) -> str:
    """Escape line breaks and terminal control codes, which a column name or a level may contain."""
    return cell if cell.isprintable() else repr(cell)[1:-1]


def _render_text(table: Table) -> str:
    """The first column is aligned left, and the others right."""
    rows = [[_escape_control_characters(cell) for cell in row] for row in table]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], other_widths, strict=True)]) for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def _render_html_row(cells: Sequence[str], tag: str) -> str:
    # The span keeps a notebook from reading the text between two dollar signs as mathematics.
    first_cell, *other_cells = (html.escape(cell).replace("$", "<span>$</span>") for cell in cells)
    other_html = "".join(f"<{tag}>{cell}</{tag}>" for cell in other_cells)
    return f'<tr><{tag} style="text-align:left">{first_cell}</{tag}>{other_html}</tr>'


def _render_html(table: Table) -> str:
    first_row, *other_rows = table
    rows = [_render_html_row(first_row, "th" if len(first_row) > 2 else "td")]
    rows += [_render_html_row(row, "td") for row in other_rows]
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
