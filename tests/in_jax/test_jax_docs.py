import pytest
from reading import blocks


@pytest.mark.parametrize("block", blocks("console", "sh", suite="jax"))
def test_the_docs_commands_do_what_is_shown(reader, block):
    reader.follow(block)
