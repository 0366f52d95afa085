"""Numbers that the kernels and the reference must agree on. Importable without Triton."""

# An additive mask hides a key that it puts this far below the row's best key. Padding spelled -10000 is -9984 in
# bfloat16, and real biases stay far above that.
HIDING_GAP = 8192.0
