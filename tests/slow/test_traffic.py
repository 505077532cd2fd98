"""A long life of shapes that never repeat."""

from ranges import assert_memory_stays_flat


def test_memory_stays_flat_over_10000_shapes_with_no_compiler(tmp_path):
    assert_memory_stays_flat(10_000, tmp_path)
