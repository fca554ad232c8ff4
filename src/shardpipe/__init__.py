"""One data graph for PyTorch that converts to shards or feeds training.

Names are imported on first use, so that the command line starts without torch.
`__init__.pyi` lists them, for this module and for type checkers alike.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
