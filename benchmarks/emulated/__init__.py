"""Counts what Arm code executes under QEMU, and estimates its cycles with llvm-mca."""
