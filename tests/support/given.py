"""Example inputs that a test may change."""

import numpy as np


class Given:
    """A subclass keeps them by name in `given`."""

    def set(self, **values):
        for name, value in values.items():
            if isinstance(self.given[name], np.ndarray):
                self.given[name][...] = value
            else:
                self.given[name] = value
        return self
