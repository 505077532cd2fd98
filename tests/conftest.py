import os

import pytest

pytest.register_assert_rewrite("kit")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache, unless KILN_CACHE_DIR names one."""
    os.environ.setdefault("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
