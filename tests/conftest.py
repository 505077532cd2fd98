import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("kit", "ranges")
COMMAND = Path(os.environ.get("KILN", Path(__file__).parent.parent / "build" / "kiln"))
os.environ["KILN_LIBRARY"] = str(COMMAND.with_name("libkiln.so.0").resolve())

# A finding must not pass for a refusal, which exits with 1.
os.environ |= {
    "ASAN_OPTIONS": "exitcode=70:allocator_may_return_null=1:" + os.environ.get("ASAN_OPTIONS", ""),
    "UBSAN_OPTIONS": "exitcode=70:print_stacktrace=1",
}


def pytest_configure():
    from kit import forcing  # only once its asserts are registered

    if route := os.environ.get("KILN_TEST_ROUTE"):
        os.environ |= forcing(route)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache, unless KILN_CACHE_DIR names one."""
    os.environ.setdefault("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
