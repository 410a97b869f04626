"""Where ONNX Runtime's libraries come from."""

import hashlib
from dataclasses import replace
from pathlib import Path

import pytest

from farm.devices.local import local_class
from farm.errors import FarmError, InputError
from farm.ir.target import DeviceClass, Target
from farm.providers import installation as installing
from farm.providers import packages
from farm.providers.installation import Unavailable, installation
from farm.settings import Settings, load_settings
from tests.support import onnxruntimes, web
from tests.support.onnxruntimes import AAR

AARCH64 = "aarch64-unknown-linux-gnu"
ELF_FOR_AARCH64 = b"\x7fELF" + bytes(14) + b"\xb7\0"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(installing, "toolchain_for", lambda *given: None)
    monkeypatch.setattr(installing, "_adapter", lambda toolchain: Path("adapter.so"))


def installed_for(triple, npu=None, **own):
    settings = Settings.model_validate({"onnxruntime": {"local": own}})
    return installation(settings, "local", DeviceClass("id", "", Target(triple), 1), npu)


def test_a_device_like_this_machine_needs_no_download():
    found = installed_for(local_class().target.mtriple)
    assert (found.library, list(found.providers)) == (onnxruntimes.real_library(), ["cpu"])


def test_the_aar_is_verified_and_fetched_once(monkeypatch):
    with web.serving(onnxruntimes.maven_files("x86_64")) as server:
        monkeypatch.setenv("FARM_MAVEN_URL", server.url + "/")
        whole, server.files[AAR] = server.files[AAR], server.files[AAR] + b"x"
        with pytest.raises(Unavailable, match="is damaged or was replaced: its sha1 is"):
            installed_for("x86_64-unknown-linux-android")
        server.files[AAR] = whole
        found = [installed_for("x86_64-unknown-linux-android") for _ in range(2)][1]
        assert server.requests.count(AAR) == 2
        with pytest.raises(Unavailable, match="has no library that matches jni/arm64-v8a"):
            installed_for("aarch64-unknown-linux-android")
    assert [file.name for file in found.files] == ["libonnxruntime.so"]
    assert list(found.providers) == ["cpu", "xnnpack", "nnapi"]


def test_a_failed_download_names_its_cause(monkeypatch):
    with web.closed_port() as url:
        monkeypatch.setenv("FARM_MAVEN_URL", url)
        with pytest.raises(Unavailable, match=f"Can't download {url}.*Connection refused"):
            installed_for("aarch64-unknown-linux-android")


def test_a_wheel_must_have_the_pinned_digest(monkeypatch):
    wheel = replace(packages.WHEELS["onnxruntime", "aarch64"], name="stand_in")
    about = f"stand_in-{wheel.version}.dist-info"
    content = onnxruntimes.archive(
        {
            "stand_in/capi/libonnxruntime.so.1.2": ELF_FOR_AARCH64,
            f"{about}/METADATA": f"Metadata-Version: 2.1\nName: stand_in\nVersion: {wheel.version}",
            f"{about}/WHEEL": "Wheel-Version: 1.0",
        }
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", ".")
    with pytest.raises(FarmError, match=r"pip can't download stand_in.*No matching distribution"):
        packages.of_wheel(wheel)
    Path(f"stand_in-{wheel.version}-cp311-cp311-{wheel.platform}.whl").write_bytes(content)
    with pytest.raises(FarmError, match=f"was replaced: its sha256 is .*, not '{wheel.sha256}'"):
        packages.of_wheel(wheel)
    (library,) = packages.of_wheel(replace(wheel, sha256=hashlib.sha256(content).hexdigest()))
    assert library.read_bytes() == ELF_FOR_AARCH64


@pytest.mark.parametrize(
    ("triple", "npu", "own", "message"),
    [
        ("armv7-unknown-linux-gnueabihf", None, {}, "no package of onnxruntime for armv7 Linux"),
        (AARCH64, None, {"library": "absent.so"}, "There is no file absent.so"),
        (AARCH64, None, {"library": "text.so"}, "text.so is not an ELF file. Check `library`"),
        (AARCH64, None, {"library": "text.aar"}, "text.aar is not a whole wheel or AAR"),
        (AARCH64, None, {"library": "."}, "holds no libonnxruntime.so"),
        ("x86_64-unknown-linux-gnu", None, {"library": "arm.so"}, "was linked for aarch64"),
        (AARCH64, "vitis", {}, "Only AMD's build has the Vitis AI provider"),
        ("aarch64-unknown-linux-android", "qnn", {}, "lacks Qualcomm's provider"),
        (AARCH64, "qnn", {}, r"Qualcomm's libraries are an extra.*\[qnn\]"),
    ],
)
def test_what_is_missing_or_wrong_is_named(triple, npu, own, message, monkeypatch):
    monkeypatch.setattr(packages, "installed", lambda package: [])
    for name in ("text.so", "text.aar"):
        Path(name).write_text("<html>Not found</html>")
    Path("arm.so").write_bytes(ELF_FOR_AARCH64)
    with pytest.raises(Unavailable, match=message):
        installed_for(triple, npu, **own)


def test_ones_own_build_has_the_listed_files_and_providers():
    Path("own.aar").write_bytes(
        onnxruntimes.archive({"jni/arm64-v8a/libonnxruntime.so": ELF_FOR_AARCH64})
    )
    Path("sdk").mkdir()
    Path("sdk/libQnnHtp.so").touch()
    providers = {"XnnpackExecutionProvider": None, "QNN": {"soc_model": "57"}, "WebGPU": None}
    found = installed_for(
        "aarch64-unknown-linux-android", library="own.aar", files="sdk", providers=providers
    )
    assert found.providers == {"cpu": {}, "xnnpack": {}, "qnn": {"soc_model": "57"}, "WebGPU": {}}
    assert [file.name for file in found.files_for("qnn")] == ["libonnxruntime.so", "libQnnHtp.so"]
    assert found.files_for("cpu") == [found.library]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{locl: {library: a.so}}", "no device has the key 'locl'"),
        ("{local: {library: a.so, on_device: b.so}}", "Remove one"),
        ("{local: {provider: qnn}}", "Did you mean 'providers'"),
    ],
)
def test_mistakes_in_the_setting_are_named(entry, message):
    devices = "devices: [{name: here, key: local, via: local}]"
    Path("devices.yaml").write_text(f"{devices}\nonnxruntime: {entry}")
    with pytest.raises(InputError, match=message):
        load_settings()
