import farm


def test_the_version_needs_no_command(cli):
    assert cli("--version").stdout == f"farm {farm.__version__}\n"
