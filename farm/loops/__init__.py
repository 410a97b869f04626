"""What kernels are written with: loops, vectors, sums and elementary functions."""
