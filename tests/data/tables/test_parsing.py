"""Arrow's quick reading of a chunk, against pandas'."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.tables import parser
from fedsim.data.tables.table import Text

NUMBERS = ["1", "-2.5", "+3", "1e-3", ".5", "7.", "4 ", "", "?", "NA", "nan", "inf"]
WORDS = ["north", "Nörth ", "", "NA", "007", "a b"]


def values(cells):
    if isinstance(cells, Text):
        return [cells.values[code] if code >= 0 else None for code in cells.codes]
    return [None if np.isnan(number) else number for number in cells]


@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ",")])
@given(
    rows=st.lists(st.tuples(st.sampled_from(NUMBERS), st.sampled_from(WORDS)), min_size=1),
    odd=st.sampled_from([None, None, ("five", "x"), ("1", " x"), (" 1", "x"), ("1", '"x"')]),
)
def test_both_readers_give_the_same_cells(separator, decimal, rows, odd):
    lines = (f"{n.replace('.', decimal)}{separator}{w}\n" for n, w in rows + [odd] * bool(odd))
    arguments = "".join(lines).encode(), separator, 2, {1}, decimal
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parser, "LARGE", 0)
        found = parser._parse_chunk(*arguments) if odd else parser._by_arrow(*arguments)
    expected = parser._by_pandas(*arguments)
    assert [values(found[at]) for at in (0, 1)] == [values(expected[at]) for at in (0, 1)]
