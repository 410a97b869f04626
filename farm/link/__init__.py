"""A plan and its kernels become a library."""
