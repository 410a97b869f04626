from tests.support.cores import own_core_lock  # noqa: F401
