"""Memory that refuses what a GPU would let pass. Each access is an array of [threads, bytes] addresses."""

import ctypes

import numpy as np

JUNK = 0x5D


class GlobalMemory:
    """This process's own, within the given spans of addresses."""

    def __init__(self, spans):
        self.spans = spans

    def window(self, places):
        low, end = int(places.min()), int(places.max()) + 1
        assert any(start <= low and end <= stop for start, stop in self.spans), "access outside every buffer"
        return np.ctypeslib.as_array((ctypes.c_uint8 * (end - low)).from_address(low)), places - low

    def read(self, places, threads):
        window, offsets = self.window(places)
        return window[offsets]

    def write(self, places, threads, data):
        window, offsets = self.window(places)
        window[offsets] = data


class SharedMemory:
    """Remembers which warps have touched each byte since the last barrier, and lets copies land as late as they may."""

    def __init__(self, size, warps):
        self.data = np.full(size, JUNK, np.uint8)
        self.was_read, self.was_written = np.zeros((2, size, warps), bool)
        self.copies = [[]]  # in groups, of which the last is open

    def touch(self, places, threads, marks, conflicts):
        warps = (threads // 32)[:, None]
        assert (conflicts[places].sum(-1) == conflicts[places, warps]).all(), "warps race for shared memory"
        marks[places, warps] = True

    def read(self, places, threads):
        self.touch(places, threads, self.was_read, self.was_written)
        return self.data[places]

    def write(self, places, threads, data):
        self.touch(places, threads, self.was_written, self.was_read)
        self.data[places] = data

    def pass_barrier(self):
        self.was_read[:] = self.was_written[:] = False

    def start_copy(self, places, threads, data):
        self.write(places, threads, JUNK)
        self.copies[-1].append((places, threads, data))

    def await_copies(self, groups_left):
        while len(self.copies) - 1 > groups_left:
            for copy in self.copies.pop(0):
                self.write(*copy)
