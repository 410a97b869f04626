"""The one tiled matrix product that convolutions and matmul share."""
