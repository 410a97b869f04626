"""Expected failures. Each message names the cause and the next step."""


class FarmError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(FarmError):
    """A model, file, flag or setting can't be used."""

    exit_status = 2


class DiskFull(FarmError):
    """A folder on this machine has no room. No model, config or device is to blame."""
