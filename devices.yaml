# The devices of this farm. docs/devices.md walks through a phone and a board, and
# docs/settings.md lists every field.

# Where `farm up` listens. On loopback it lets in only you, root and these users.
tracker: 127.0.0.1:9190
dashboard: 127.0.0.1:9180
# users: []

devices:
  - {name: here, key: local, via: local}

  # Every attached phone, also those plugged in later. Needs adb and the Android NDK.
  # - {name: phones, key: android, via: adb}

  # One phone, by its serial in `adb devices`, or by HOST:PORT over the network.
  # - {name: pixel8, key: android, via: adb, serial: 38211FDJH000XX}

  # A board that `ssh pi@pi5.local` reaches without a password. It needs nothing installed.
  # - {name: pi5, key: rpi5, via: ssh, host: pi@pi5.local}

  # An emulator proves a build and says nothing about speed.
  # - name: arm-emulated
  #   key: arm64
  #   via: local
  #   emulator: qemu-aarch64 -L /usr/aarch64-linux-gnu
  #   target: {mtriple: aarch64-unknown-linux-gnu, mcpu: cortex-a76}

  # An RPC server that someone else starts and points at the tracker.
  # - name: lab
  #   key: lab
  #   via: external
  #   target: {mtriple: x86_64-unknown-linux-gnu, mcpu: x86-64-v3}

# nightly:
#   - {model: resnet50, key: local, time: 30m}
