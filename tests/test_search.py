import math

from hypothesis import given
from hypothesis import strategies as st

from twinrun._compare.search import minimal, narrowest


@given(st.integers(1, 500), st.data())
def test_the_narrowest_stretch_in_few_tries(length, data):
    first = data.draw(st.integers(0, length - 1))
    last, tries = data.draw(st.integers(first, length - 1)), []

    def shows(window):
        tries.append(window)
        return first in window and last in window

    assert narrowest(length, shows) == range(first, last + 1)
    assert len(tries) <= 3 * math.log2(length) + 2


@given(st.lists(st.frozensets(st.sampled_from("abcdefgh"), min_size=1), min_size=1, max_size=3))
def test_a_minimal_set_is_enough_and_has_nothing_to_spare(cures):
    def enough(names):
        return any(cure <= names for cure in cures)

    found = frozenset(minimal("abcdefgh", enough))
    assert enough(found) and not any(enough(found - {name}) for name in found)
