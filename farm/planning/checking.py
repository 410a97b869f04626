"""Checks a library on a leased device, and stores what it finds for builds to go by."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from farm.builds import fingerprints
from farm.errors import FarmError
from farm.measure.runner import Fault
from farm.planning.specs import BuildSpec
from farm.records import Check
from farm.rpc.session import RpcError
from farm.rpc.vm import RemoteModel
from farm.store.database import open_store
from farm.verify.accuracy import check_model
from farm.verify.compare import Agreement
from farm.verify.tolerance import OVERFLOWED

_TOO_LARGE = "With such inputs in --calibrate, the layers that they overflow stay in float32."


@contextlib.contextmanager
def device_errors(device: str, has_given_input: bool = False) -> Iterator[None]:
    try:
        yield
    except (RpcError, Fault) as error:
        if OVERFLOWED in str(error):
            problem = OVERFLOWED + " on the given input" * has_given_input
            raise FarmError(f"On {device}, the model {problem}. {_TOO_LARGE}") from None
        raise FarmError(
            f"The model failed on {device}: {error}. Run `farm doctor`, then try again."
        ) from None


def verify(remote: RemoteModel, library: Path, spec: BuildSpec, device: str) -> Agreement:
    """Raises FarmError if its answers are wrong. The finding is stored, for builds to go by."""
    model = spec.model
    agreement = check_model(model, remote.run)
    fingerprint = fingerprints.of_library(library)
    with open_store() as store:
        known = store.latest_check(model.identity, spec.scope, fingerprint)
        if known is None or known.problem != agreement.problem:
            store.add(Check(model.identity, spec.scope, fingerprint, device, agreement.problem))
    if problem := agreement.problem:
        advice = "`farm tune` checks each kernel on the device."
        advice = _TOO_LARGE if OVERFLOWED in problem else advice
        raise FarmError(f"On {device}, the model {problem}. {advice}")
    return agreement
