import numpy as np


class BoxFiller:
    """A fake `Sam2Tracker` whose masks are its prompt boxes, filled."""

    def __init__(self, model, prompts, shape):
        self.boxes, self.shape = {}, shape

    def prompt(self, key, prompt):
        self.boxes[key] = prompt.values

    def forget(self, keys):
        self.boxes = {key: box for key, box in self.boxes.items() if key not in keys}

    def __call__(self, frame):
        y, x = np.indices(self.shape)
        return {
            k: (x >= a) & (y >= b) & (x < c) & (y < d) for k, (a, b, c, d) in self.boxes.items()
        }
