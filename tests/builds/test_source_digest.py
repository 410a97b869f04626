import pytest

from farm.builds import source_digest


@pytest.mark.parametrize(
    ("changed", "matters"),
    [
        ("backends/cpu/a.py", True),
        ("ir/target.py", True),
        ("new/a.py", True),
        ("cli/a.py", False),
        ("runtime/embedded/a.c", True),
        ("runtime/embedded/a.h", True),
        ("ir/a.pyc", False),
    ],
)
def test_the_digest_follows_only_what_may_generate_code(tmp_path, changed, matters):
    for version in ("old", "new"):
        source = tmp_path / version / changed
        source.parent.mkdir(parents=True)
        source.write_text(version)
    old, new = (source_digest.of_compiler(tmp_path / version) for version in ("old", "new"))
    assert (old != new) == matters
