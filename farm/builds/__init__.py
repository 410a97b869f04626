"""Compiling for a device class: workers here or on a cluster, and the cache of libraries."""
