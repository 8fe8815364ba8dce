"""PyTorch's graphs as generated kernels: the backend of torch.compile, and tare.iterate."""
