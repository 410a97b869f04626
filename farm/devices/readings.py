"""Heat and battery: what a device reports, and when it must rest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from farm.devices.facts import parse_sections, sections_script

# Each pair is (rest from, resume at): the gap keeps a device from flapping.
ARM_CPU_CELSIUS = (80, 75)
BATTERY_CELSIUS = (45, 42)
BATTERY_PERCENT = (25, 30)

LINUX_FILES = (
    "/sys/class/thermal/thermal_zone*/temp",
    "/sys/class/thermal/cooling_device*/type",
    "/sys/class/thermal/cooling_device*/cur_state",
    # A Raspberry Pi's firmware. Newer kernels drop these flags, and keep only the voltage alarm.
    "/sys/devices/platform/soc*/*firmware/get_throttled",
    "/sys/devices/platform/*firmware/get_throttled",
    "/sys/class/hwmon/hwmon*/name",
    "/sys/class/hwmon/hwmon*/in0_lcrit_alarm",
)
ANDROID_SCRIPT = sections_script({"heat": "dumpsys thermalservice", "battery": "dumpsys battery"})
_CPU_SENSOR, _SKIN_SENSOR = 0, 3


@dataclass(frozen=True)
class Readings:
    """A device's temperatures and charge, in degrees Celsius and percent.

    `throttling` says how the device shows that it throttles.
    """

    temperature: float | None = None
    throttling: str | None = None
    battery_level: float | None = None
    battery_temperature: float | None = None


@dataclass(frozen=True)
class Rest:
    """Why a device must take no work for now."""

    reason: str
    is_hot: bool


def need_for_rest(readings: Readings, is_resting: bool, is_arm_board: bool) -> Rest | None:
    """Phones and x86 chips run hot by design, and say themselves when they throttle."""
    if readings.throttling:
        return Rest(f"throttled: {readings.throttling}", True)
    if is_arm_board and (readings.temperature or 0) >= ARM_CPU_CELSIUS[is_resting]:
        return Rest(f"at {readings.temperature:.0f} °C; resumes below {ARM_CPU_CELSIUS[1]}", True)
    if (heat := readings.battery_temperature or 0) >= BATTERY_CELSIUS[is_resting]:
        return Rest(f"battery at {heat:.0f} °C; resumes below {BATTERY_CELSIUS[1]}", True)
    level = readings.battery_level
    if level is not None and level < BATTERY_PERCENT[is_resting]:
        return Rest(f"battery at {level:.0f}%; resumes at {BATTERY_PERCENT[1]}%", False)
    return None


def parse_android(output: str) -> Readings:
    sections = parse_sections(output)
    status = _number("Thermal Status", sections["heat"])
    # The section of cached temperatures goes stale, and some sensors report volts.
    current = re.search(r"Current temperatures from HAL:\n((?:[ \t].*\n)*)", sections["heat"])
    sensors = re.findall(r"mValue=(-?[\d.]+), mType=(\d+)", current[1] if current else "")
    has_battery = not re.search(r"^\s*present: false", sections["battery"], re.MULTILINE)
    battery = sections["battery"] if has_battery else ""
    level, tenths = _number("level", battery), _number("temperature", battery)
    battery_temperature = None if tenths is None else tenths / 10
    temperature = battery_temperature
    for wanted in (_SKIN_SENSOR, _CPU_SENSOR):
        values = [float(value) for value, kind in sensors if int(kind) == wanted]
        temperature = max(values, default=temperature)
    return Readings(
        temperature=temperature,
        throttling=f"Android's thermal status is {status}" if status and status > 0 else None,
        battery_level=None if level is None else 100 * level / (_number("scale", battery) or 100),
        battery_temperature=battery_temperature,
    )


def parse_linux(files: Mapping[str, str]) -> Readings:
    temperatures = []
    throttling = None
    for path, value in files.items():
        folder, _, name = path.rpartition("/")
        if name == "temp" and value.isdigit() and int(value) < 150_000:
            temperatures.append(int(value) / 1000)
        elif name == "cur_state" and value != "0" and "cpufreq" in files.get(f"{folder}/type", ""):
            throttling = "the kernel has lowered the clock"
        # The low bits are about now, the high ones about any time since boot.
        elif name == "get_throttled" and re.fullmatch("[0-9a-f]+", value) and int(value, 16) & 0xF:
            cause = "a weak power supply" if int(value, 16) & 1 else "heat"
            throttling = f"the firmware has lowered the clock because of {cause}"
        elif (
            name == "in0_lcrit_alarm" and value == "1" and files.get(f"{folder}/name") == "rpi_volt"
        ):
            throttling = "the firmware has lowered the clock because of a weak power supply"
    return Readings(max(temperatures, default=None), throttling)


def _number(name: str, text: str) -> int | None:
    match = re.search(rf"^\s*{name}: (-?\d+)\s*$", text, re.MULTILINE)
    return int(match[1]) if match else None
