import pytest

pytest.register_assert_rewrite("tests.services.project")  # tests import it before they name it as a plugin
