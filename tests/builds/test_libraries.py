import os
import time

from farm.builds import libraries


def test_the_library_cache_drops_the_oldest_but_none_in_use(tmp_path):
    ages = {"now.so": 0, "also.so": 1, "hour.so": 3600, "day.so": 90000, "building-x": 90000}
    for name, age in ages.items():
        path = tmp_path / name
        path.write_bytes(bytes(10)) if name.endswith(".so") else path.mkdir()
        os.utime(path, (time.time() - age,) * 2)
    libraries.trim(tmp_path, limit=30)
    assert {path.name for path in tmp_path.iterdir()} == {"now.so", "also.so", "hour.so"}
    libraries.trim(tmp_path, limit=5)
    assert {path.name for path in tmp_path.iterdir()} == {"now.so", "also.so"}
