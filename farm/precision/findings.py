"""The old name of `stored_calibration`."""

from farm.precision.stored_calibration import calibration_of

findings_of = calibration_of
