"""The kernels for a GPU, where launches and waits of the host cost more than arithmetic. kernels.py chooses them."""
