import re
from pathlib import Path

import pytest

from farm.errors import InputError
from farm.ir.target import Target
from farm.settings import Address, Settings, load_settings, parse_duration

ROOT = Path(__file__).parents[2]
FULL = """\
tracker: 127.0.0.1:9000
ndk: sdk/ndk
devices:
  - {name: here, key: local, via: local, cpus: 4-6}
  - {name: "no", key: 5, via: ADB, serial: 0123456789}
  - name: pi5
    key: rpi5
    via: ssh
    host: pi@pi5.local
    cpus: [1, 2]
    toolchain: ./tools/g++ --sysroot '/a b'
nightly:
  - {model: models/a.onnx, key: local, keys: [rpi5], time: 1h30m, shapes: {data: 1x3x8x8}}
"""


def load(text):
    Path("devices.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings()


def test_fields_read_as_meant():
    settings = load(FULL)
    here, phone, board = settings.devices
    assert settings.tracker == Address("127.0.0.1", 9000)
    assert (here.cpus, board.cpus) == ((4, 5, 6), (1, 2))
    assert (phone.name, phone.key, phone.via, phone.serial) == ("no", "5", "adb", "0123456789")
    assert board.toolchain == (str(Path.cwd() / "tools/g++"), "--sysroot", "/a b")
    assert settings.ndk == Path.cwd() / "sdk/ndk"
    (job,) = settings.nightly
    assert (job.keys, job.time, job.shapes) == (("local", "rpi5"), 5400, {"data": (1, 3, 8, 8)})
    assert job.model == str(Path.cwd() / "models/a.onnx")
    assert Settings.model_validate(settings.model_dump(mode="json", exclude_unset=True)) == settings


@pytest.mark.parametrize("serial", ["0123", "0089", "1e10", "0x1F", "1_000", "12:30", "yes"])
def test_serials_stay_text(serial):
    text = f"devices:\n- name: a\n  key: a\n  via: adb\n  serial: {serial}\n"
    assert load(text).devices[0].serial == serial


def test_a_file_saved_on_windows_reads_the_same():
    assert load("\ufeff" + FULL.replace("\n", "\r\n\r\n")) == load(FULL)


def test_where_settings_come_from(monkeypatch):
    assert [(d.name, d.key, d.via) for d in load_settings().devices] == [("here", "local", "local")]
    assert load("# nothing yet\n") == Settings()
    for port, name in enumerate(("devices.yaml", "variable.yaml", "flag.yaml"), 1):
        Path(name).write_text(f"tracker: localhost:{port}")
    assert load_settings().tracker.port == 1
    monkeypatch.setenv("FARM_CONFIG", "variable.yaml")
    assert load_settings().tracker.port == 2
    assert load_settings(Path("flag.yaml")).tracker.port == 3
    with pytest.raises(InputError, match=r"missing\.yaml: No such file"):
        load_settings(Path("missing.yaml"))


def test_the_repositorys_file_works_as_it_is_and_uncommented():
    text = (ROOT / "devices.yaml").read_text()
    assert load(text).devices == Settings().devices
    settings = load(re.sub(r"(?m)^( *)# (?=- |  |nightly)", r"\1", text))
    assert {device.via for device in settings.devices} == {"local", "ssh", "adb", "external"}
    assert settings.nightly


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("via: adb, serail: 1", "unknown field 'serail'. Did you mean 'serial'?"),
        ("via: local, Threads: 1", "Did you mean 'threads'?"),
        ("via: local, threads: many", "field 'threads': expected a valid integer, but got 'many'"),
        ("via: local, threads: 0", "field 'threads'"),
        ("via: local, cpus: [one]", "field 'cpus'"),
        ("via: local, cpus: []", "field 'cpus'"),
        ("via: usb", "field 'via': expected 'local', 'ssh', 'adb' or 'external'"),
        ("threads: 1", "field 'via' is missing"),
        ("via: ssh", "field 'host' is missing"),
        ("via: ssh, host: -oProxyCommand=x", "field 'host'"),
        ("via: ssh, host: 'a; b'", "field 'host'"),
        ("via: ssh, host: a, serial: 1", "field 'serial' has no meaning"),
        ("via: adb, serial: -d", "field 'serial'"),
        ("via: adb, serial: ", "field 'serial' is empty"),
        ("via: external", "field 'target' needs an mtriple"),
        ("via: local, target: {mcup: x}", "field 'target': unknown field 'mcup'"),
        ("via: local, target: llvm -mcpu=x", "field 'target': expected fields"),
        ("via: local, target: {mattr: [neon]}", "field 'target.mattr'"),
        ('via: local, toolchain: "a \'b"', "field 'toolchain'"),
    ],
)
def test_a_mistake_names_the_file_the_device_and_the_field(fields, message):
    with pytest.raises(InputError) as error:
        load(f"devices:\n- {{name: pi, key: k, {fields}}}")
    assert str(error.value).startswith("devices.yaml: device 'pi': ")
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FULL.replace("pi5\n", "here\n", 1), "device 'here': field 'name': 'here' is a duplicate"),
        (FULL.replace("key: 5", "key: 'a:b'"), "device 'no': field 'key'"),
        (FULL.replace("name: here, ", ""), "device 1: field 'name' is missing"),
        (FULL.replace("1h30m", "soon"), "field 'time': 'soon' is not a duration"),
        (FULL.replace("time: 1h30m, ", ""), "'time' or 'trials' is missing"),
        (FULL + "devices: []", "line 14: field 'devices' is given twice"),
        ("devices: [{name: a, key: k, via: adb}, {name: b, key: k, via: adb}]", "every attached"),
        ("devices: []", "field 'devices': is empty"),
        ("devices: {name: a}", "expected a list"),
        ("devices:\n\t- a", "not tabs"),
        ("tracker:\xa0a:1\ndevices: []", "no-break spaces"),
        ("device: []", "Did you mean 'devices'?"),
        ("tracker: 9190", "HOST:PORT"),
        ("device_ports: 9209-9200", "like 9200-9209"),
        ("device_ports: [9200, 9300]", "like 9200-9209"),
        ("users: [two words]", "a login name"),
        ("- a", "expected fields"),
        ("a: !!python/object/apply:os.getpid []", "line 1"),
        ("[" * 2000, "not YAML"),
        ("\0", "not YAML"),
        ("#" * (1 << 21), "limit"),
        (FULL.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_other_mistakes(text, message):
    with pytest.raises(InputError, match=r"^devices\.yaml") as error:
        load(text)
    assert message in str(error.value)


def test_anchors_merge_without_growing():
    lines = ["devices:", "- &d0 {name: d0, key: k, via: local}"]
    lines += [f"- &d{n} {{<<: [*d{n - 1}, *d{n - 1}], name: d{n}}}" for n in range(1, 40)]
    assert [device.name for device in load("\n".join(lines)).devices] == [
        f"d{n}" for n in range(40)
    ]


def test_a_target_overrides_the_probe():
    def over(target):
        settings = load(f"devices: [{{name: a, key: a, via: local, target: {target}}}]")
        return settings.devices[0].target.over(Target("x86_64-linux", "x86-64-v4", ("+a", "+b")))

    assert over("{mattr: -a}") == Target("x86_64-linux", "x86-64-v4", ("+b", "-a"))
    assert over("{mcpu: znver3}") == Target("x86_64-linux", "znver3")
    assert over("{mtriple: aarch64-linux}") == Target("aarch64-linux")


@pytest.mark.parametrize("users", ["[Lab, 1001]", "Lab, 1001", "\n  - Lab\n  - 1001"])
def test_users_and_ports(users):
    settings = load(f"users: {users}\ndevice_ports: 9200 - 9209")
    assert (settings.users, settings.device_ports) == (("Lab", "1001"), (9200, 9209))
    assert Settings.model_validate(settings.model_dump(mode="json", exclude_unset=True)) == settings
    assert load("users:\ndevice_ports:").users == ()


def test_durations():
    texts = ("90", "90s", "1.5m", "1m 30s", "1.5 MIN")
    assert {parse_duration(text) for text in texts} == {90}
    for text in ("", "0", "-5m", "10x", "1h30", "nan", "m", "1" * 500):
        with pytest.raises(InputError):
            parse_duration(text)


def test_a_jobs_words_may_be_in_any_case(tmp_path):
    words = "backend: OpenCL, precision: Float16, channel_order: BGR, fit: Crop"
    (tmp_path / "any.yaml").write_text(f"nightly: [{{model: resnet50, trials: 1, {words}}}]")
    (job,) = load_settings(tmp_path / "any.yaml").nightly
    assert (job.backend, job.precision) == ("opencl", "float16")
    assert (job.channel_order, job.fit) == ("bgr", "crop")
