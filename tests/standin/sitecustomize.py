"""Loads the stand-in device just before torch is imported, in this process and its children."""

import ctypes
import importlib.util
import os
import sys


class _Finder:
    busy = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.busy:
            return None
        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        plain = spec.loader.exec_module

        def exec_module(torch):
            ctypes.CDLL(os.environ["STANDIN_CUDA"], ctypes.RTLD_GLOBAL)
            plain(torch)
            importlib.import_module("standin_cuda").install()

        spec.loader.exec_module = exec_module
        return spec


# Behind the finder by which `twinrun record` waits for torch.
sys.meta_path.insert(sum(type(f).__name__ == "_Waiter" for f in sys.meta_path), _Finder())
