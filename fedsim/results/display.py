"""What a notebook shows for a run, a comparison or a data set."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str] = ()
) -> str:
    """With no style of its own, so that it follows the notebook's theme."""

    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head, body = row(columns, "th") if columns else "", "".join(row(cells, "td") for cells in rows)
    # The classes keep Jupyter from reading text between dollars as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        f"<p><small>{escape(' '.join(notes))}</small></p></div>"
    )
