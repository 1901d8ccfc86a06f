"""The passes that bring in the native CPU kernels: fusion, products and frozen weights."""
