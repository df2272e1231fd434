"""Which kernels run, and the adapters that call them. Internal."""
