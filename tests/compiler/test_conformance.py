"""ONNX's own tests of single operators, on their own inputs."""

import pytest

from tests.support import conformance

IN_ONE_LIBRARY = 50


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_are_right_but_those_known_to_be_refused(tmp_path):
    cases, verdicts = conformance.cases(), {}
    for first in range(0, len(cases), IN_ONE_LIBRARY):
        verdicts |= conformance.verdicts(cases[first : first + IN_ONE_LIBRARY], tmp_path)
    refused = {name: verdict for name, verdict in verdicts.items() if verdict != "right"}
    assert len(verdicts) > 1000
    assert [name for name, verdict in verdicts.items() if verdict == "wrong"] == []
    assert refused.keys() == conformance.REFUSED, refused
