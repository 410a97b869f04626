import subprocess

import pytest

from farm.devices.facts import parse_files, print_files
from farm.devices.readings import LINUX_FILES, Readings, need_for_rest, parse_android, parse_linux

HEAT = """IsStatusOverride: false
Thermal Status: {status}
Cached temperatures:
\tTemperature{{mValue=99.0, mType=0, mName=BIG, mStatus=3}}
Current temperatures from HAL:
{sensors}Current cooling devices from HAL:
\tCoolingDevice{{mValue=200, mType=0, mName=fan}}
"""
SENSORS = """\tTemperature{mValue=4200.0, mType=6, mName=vbat, mStatus=0}
\tTemperature{mValue=51.5, mType=0, mName=BIG, mStatus=0}
\tTemperature{mValue=33.0, mType=3, mName=skin, mStatus=0}
"""
BATTERY = "  Capacity level: 3\n  present: true\n  level: 80\n  scale: 100\n  temperature: 274\n"


def android(heat, battery=BATTERY):
    return parse_android(f"@@heat\n{heat}@@battery\n{battery}@@end\n")


def test_a_phones_current_temperature_is_neither_cached_nor_a_voltage():
    assert android(HEAT.format(status=0, sensors=SENSORS)) == Readings(51.5, None, 80, 27.4)
    assert android(HEAT.format(status=0, sensors="")).temperature == 27.4
    assert "status is 1" in android(HEAT.format(status=1, sensors="")).throttling


def test_an_old_phone_and_a_box_without_a_battery():
    assert android("Can't find service: thermalservice\n") == Readings(27.4, None, 80, 27.4)
    assert android("", "  present: false\n  level: 0\n") == Readings()


PI_4 = "devices/platform/soc/soc:firmware/get_throttled"
PI_5 = "devices/platform/soc@107c000000/soc@107c000000:firmware/get_throttled"
HWMON, COOLER = "class/hwmon/hwmon1/", "class/thermal/cooling_device0/"


@pytest.fixture
def read_board(tmp_path):
    """Reads a /sys with these files by the command that runs over ssh."""

    def read(files):
        for name, text in files.items():
            (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "sys" / name).write_text(text + "\n")
        command = print_files(f".{pattern}" for pattern in LINUX_FILES)
        output = subprocess.run(["sh", "-c", command], capture_output=True, text=True).stdout
        return parse_linux(parse_files(output.replace("./sys/", "/sys/")))

    return read


def test_a_board_that_throttled_only_in_the_past(read_board):
    files = {
        "class/thermal/thermal_zone0/temp": "61000",
        "class/thermal/thermal_zone1/temp": "-273000",
        COOLER + "type": "pwm-fan",
        COOLER + "cur_state": "3",
        HWMON + "name": "rpi_volt",
        HWMON + "in0_lcrit_alarm": "0",
        "class/hwmon/hwmon2/name": "ina238",
        "class/hwmon/hwmon2/in0_lcrit_alarm": "1",
        PI_4: "e0000",
    }
    assert read_board(files) == Readings(61.0)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({PI_4: "50005"}, "power supply"),
        ({PI_4: "80008"}, "heat"),
        ({PI_5: "60006"}, "heat"),
        ({HWMON + "name": "rpi_volt", HWMON + "in0_lcrit_alarm": "1"}, "power supply"),
        ({COOLER + "type": "cpufreq-cpu4", COOLER + "cur_state": "1"}, "kernel"),
    ],
)
def test_a_board_that_throttles(read_board, files, cause):
    assert cause in read_board(files).throttling


def test_colons_in_folders_and_in_values():
    files = {f"/sys/{PI_4}": "0", f"/sys/{COOLER}type": "PCIe_Port_Link_Speed_0000:00:00.0"}
    assert parse_files("".join(f"{path}:{text}\n" for path, text in files.items())) == files


@pytest.mark.parametrize(
    ("field", "bad", "between", "good", "is_hot"),
    [
        ("temperature", 81, 77, 70, True),
        ("battery_temperature", 46, 43, 40, True),
        ("battery_level", 20, 27, 31, False),
    ],
)
def test_resting_ends_only_well_clear_of_the_limit(field, bad, between, good, is_hot):
    def rest(value, is_resting):
        return need_for_rest(Readings(**{field: value}), is_resting, is_arm_board=True)

    assert rest(bad, False).is_hot == is_hot
    assert (rest(between, False), bool(rest(between, True))) == (None, True)
    assert rest(good, True) is None


def test_a_hot_pc_or_phone_rests_only_when_it_says_so():
    assert need_for_rest(Readings(temperature=95), False, is_arm_board=False) is None
    assert need_for_rest(Readings(throttling="yes"), False, is_arm_board=False).is_hot
