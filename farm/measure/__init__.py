"""Timing and checking on leased devices, and whose fault a failure is."""
