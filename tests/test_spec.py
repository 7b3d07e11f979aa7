from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from twinrun import UsageError
from twinrun._spec import parse


def test_the_grammar():
    path, (first, second) = parse("dir/after.py+device:cuda:1+accumulate:2,axis=1e+0")
    assert path == Path("dir/after.py")
    assert (first.name, first.argument) == ("device", "cuda:1")
    assert (second.argument, second.options) == ("2", {"axis": "1e+0"})


@given(st.text("ab1+:,= ", max_size=12))
def test_any_text_is_read_whole_or_refused(text):
    with suppress(UsageError):
        assert "+".join(spec.text for spec in parse(text)[1]) == text.strip()
