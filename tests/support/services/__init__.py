import pytest

pytest.register_assert_rewrite(
    "tests.support.services.project"
)  # tests import it before they name it as a plugin
