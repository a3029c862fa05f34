"""From photos or a video to radiance fields, Gaussians, meshes and web pages, on a CPU.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that `import rayloom` does not wait
for PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
