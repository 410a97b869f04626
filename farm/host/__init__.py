"""This machine's cores, threads and time limits, which building and measuring share."""
