"""Checks on what XLA made of a program."""

import re


def assert_never_copied(program, arrays):
    """The compiled program holds an array of each one's shape, and copies none of that shape."""
    text = program.compiled().as_text()
    for array in arrays:
        shape = re.escape(f"[{','.join(map(str, array.shape))}]")
        assert re.search(shape, text)
        assert not re.search(rf"= \w+{shape}\S* copy\(", text)
