"""Native code: the build cache, the kernels and the driver, and the weights that are frozen for them."""
