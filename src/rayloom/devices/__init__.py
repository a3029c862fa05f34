"""The CPU and the GPU behind one seam: choosing a device, tensors on it, and launching kernels on those."""
