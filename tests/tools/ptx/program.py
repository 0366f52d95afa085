"""Run one program of a kernel's PTX on the CPU, with all its threads in step. It knows what the RTX kernel uses."""

import re
from typing import NamedTuple

import numpy as np

from .arithmetic import ARITHMETIC
from .memory import GlobalMemory, SharedMemory
from .values import decode, encode, width

WARPS = 4
THREADS = np.arange(32 * WARPS)
LANES = THREADS % 32
FIRST_LANES = THREADS - LANES
UNSET = np.full(THREADS.shape, 0xDEADBEEF, np.uint64)


class Instruction(NamedTuple):
    guard: str | None  # "%p1" or "!%p1"
    name: list[str]
    operands: list  # registers, numbers and addresses; lists for those in braces


def parse(ptx):
    """The kernel's instructions, and the place of each label."""
    body = re.search(r"\.entry.*?\n\{(.*\bret;)", ptx, re.DOTALL)[1]
    code, labels = [], {}
    for statement in re.sub(r"//.*|^\s*\.(loc|pragma).*", "", body, flags=re.MULTILINE).split(";")[:-1]:
        before, guard, name, rest = re.match(
            r"((?:[{}\s]|\$\w+:)*)(?:@(\S+)\s+)?(\S+)(.*)", statement, re.DOTALL
        ).groups()
        labels |= dict.fromkeys(re.findall(r"\$\w+", before), len(code))
        if name != ".reg":
            operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
            operands = [re.findall(r"[^{},\s]+", text) if text[0] == "{" else text for text in operands]
            code.append(Instruction(guard, name.split("."), operands))
    return code, labels


class Program:
    def __init__(self, number, parameters, spans, shared_bytes):
        self.registers = {"%tid.x": THREADS.astype(np.uint64), "%laneid": LANES.astype(np.uint64)}
        self.registers |= {"%ctaid.x": self.get(str(number)), "global_smem": self.get("0")}
        self.parameters, self.active = parameters, None
        self.memory = {"global": GlobalMemory(spans), "shared": SharedMemory(shared_bytes, WARPS)}

    def run(self, code, labels):
        place = 0
        while code[place].name != ["ret"]:
            guard, (action, *name), operands = code[place]
            place += 1
            self.active = None if guard is None else (self.get(guard.lstrip("!")) & 1) != (guard[0] == "!")
            if action == "bra":
                assert guard is None or self.active.all() or not self.active.any(), "threads part ways"
                place = labels[operands[0]] if guard is None or self.active[0] else place
            elif action in ARITHMETIC:
                self.put(operands[0], ARITHMETIC[action](name, *map(self.get, operands[1:])))
            elif guard is None or self.active.any():
                getattr(self, action)(name, *operands)
        assert not any(self.memory["shared"].copies), "a copy outlives its program"

    def get(self, operand):
        if operand not in self.registers and re.match(r"-?\d", operand):
            number = int(operand.replace("0f", "0x", 1) if operand.startswith("0f") else operand.rstrip("U"), 0)
            self.registers[operand] = np.full(THREADS.shape, number % 2**64, np.uint64)
        return self.registers.get(operand, UNSET)

    def put(self, register, bits):
        self.registers[register] = bits if self.active is None else np.where(self.active, bits, self.get(register))

    def reach(self, space, address, size):
        """The bytes that the active threads address, and those threads."""
        base, _, offset = address.strip("[]").partition("+")
        threads = THREADS if self.active is None else THREADS[self.active]
        starts = decode(self.get(base.strip()), "s32" if space == "shared" else "s64")[threads] + int(offset or "0", 0)
        assert not (starts % size).any(), "misaligned access"
        return starts[:, None] + np.arange(size), threads

    def mov(self, name, target, source):
        half = f"b{width(name[-1]) // 2}"
        if isinstance(target, list):
            for place, register in enumerate(target):
                self.put(register, decode(self.get(source) >> place * width(half), half))
        elif isinstance(source, list):
            self.put(target, decode(self.get(source[0]), half) | decode(self.get(source[1]), half) << width(half))
        else:
            self.put(target, self.get(source))

    def ld(self, name, targets, address):
        if name[0] == "param":
            return self.put(targets, self.get(str(self.parameters[int(re.search(r"param_(\d+)", address)[1])])))
        targets, size = np.atleast_1d(targets), width(name[-1]) // 8
        space = name[0].partition(":")[0]
        places, threads = self.reach(space, address, size * len(targets))
        loaded = np.zeros((len(THREADS), len(targets)), np.uint64)
        loaded[threads] = self.memory[space].read(places, threads).view(f"u{size}")
        for target, bits in zip(targets, loaded.T, strict=True):
            self.put(target, bits)

    def st(self, name, address, sources):
        data = np.stack([*map(self.get, np.atleast_1d(sources))], 1).astype(f"u{width(name[-1]) // 8}").view(np.uint8)
        space = name[0].partition(":")[0]
        places, threads = self.reach(space, address, data.shape[1])
        self.memory[space].write(places, threads, data[threads])

    def cp(self, name, *operands):
        shared = self.memory["shared"]
        if name[1] == "commit_group":
            shared.copies.append([])
        elif name[1] == "wait_group":
            shared.await_copies(int(operands[0]))
        else:
            target, source, size, _ = operands
            data = self.memory["global"].read(*self.reach("global", source, int(size, 0)))
            shared.start_copy(*self.reach("shared", target, int(size, 0)), data)

    def bar(self, name, *_):
        if name[0] != "warp":
            self.memory["shared"].pass_barrier()

    def shfl(self, name, target, source, lane, limits, members):
        lane, fixed = decode(self.get(lane), "s32") & 31, int(limits, 0) >> 8 & 31
        lanes = {"bfly": LANES ^ lane, "idx": LANES & fixed | lane & ~fixed}[name[1]]
        self.put(target, self.get(source)[FIRST_LANES + lanes])

    def ldmatrix(self, name, targets, address):
        assert "trans" not in name
        rows, _ = self.reach("shared", address, 16)
        for matrix, target in enumerate(targets):
            places = rows.reshape(-1, 4, 4)[FIRST_LANES + 8 * matrix + LANES // 4, LANES % 4]
            self.put(target, self.memory["shared"].read(places, THREADS).view(np.uint32)[:, 0].astype(np.uint64))

    def fragment(self, register, kind):
        """As [warps, 8, summed axis]: four threads hold each row of the left side, or column of the right."""
        elements = self.get(register).astype(np.uint32).view(f"u{width(kind) // 8}").astype(np.uint64)
        return decode(elements, kind).astype(np.float64).reshape(WARPS, 8, -1)

    def mma(self, name, targets, left, right, sums):
        *_, left_kind, right_kind, kind = name
        left = [self.fragment(register, left_kind) for register in left]
        right = [self.fragment(register, right_kind).swapaxes(1, 2) for register in right]
        halves = [left[half] @ right[0] + left[half + 2] @ right[1] for half in (0, 1)]
        sums = [decode(self.get(register), kind) for register in sums]
        for place, target in enumerate(targets):
            total = halves[place // 2][:, :, place % 2 :: 2].flatten() + sums[place]
            self.put(target, encode(total.astype(np.int64) if kind == "s32" else total, kind))
