"""A folder shaped like the Android NDK, whose compiler logs its arguments and forwards to Zig."""

import json
import sys
from pathlib import Path

from farm.ir.target import Target
from farm.toolchains.zig import zig_toolchain

COMPILER = """#!{python} -S
import json, os, re, sys

with open({log!r}, "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
architecture = re.fullmatch(r"--target=(\\w+)-linux-android(eabi)?\\d+", sys.argv[1])[1]
cxx, environment = {zig!r}[architecture]
rest = [word for word in sys.argv[2:] if word != "-static-libstdc++"]
if "-nostdlib++" in rest:
    rest.remove("-nostdlib++")
    cxx = (cxx[0], "cc", *cxx[2:])
if architecture == "aarch64":  # as clang does for any Android target
    rest += ["-Xclang", "-target-feature", "-Xclang", "+reserve-x18"]
if "-c" not in rest:
    rest += ["-s", "-fno-sanitize=undefined"]
os.execve(cxx[0], [*cxx, *rest], dict(os.environ, **dict(environment)))
"""


def make_ndk(root, revision="27.2.12479018"):
    compiler = Path(root, "toolchains/llvm/prebuilt/linux-x86_64/bin/clang++")
    compiler.parent.mkdir(parents=True)
    (root / "source.properties").write_text(f"Pkg.Desc = Android NDK\nPkg.Revision = {revision}\n")
    zig = {}
    for architecture in ("x86_64", "aarch64", "armv7a", "i686"):
        toolchain = zig_toolchain(Target(f"{architecture}-unknown-linux-gnu"))
        zig[architecture] = toolchain.cxx, toolchain.environment
    compiler.write_text(COMPILER.format(python=sys.executable, log=str(root / "calls"), zig=zig))
    compiler.chmod(0o755)
    return root


def calls(root):
    return [json.loads(line) for line in (root / "calls").read_text().splitlines()]
