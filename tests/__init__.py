import pytest

# Otherwise an assertion that fails in a shared helper shows none of its values.
pytest.register_assert_rewrite("tests.support")
