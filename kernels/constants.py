"""Numbers that kernels, their launch code and the reference must agree on. Importable without Triton."""

# An additive mask hides a key that it puts this far below the row's best key. Padding spelled -10000 is -9984 in
# bfloat16, and real biases stay far above that.
HIDING_GAP = 8192.0
# Added in float32, as torch adds it, a bias this negative absorbs the scores: a row with no better key is uniform.
ABSORBING_BIAS = -(2.0**28)

# The guard computes this many query rows of each head exactly, and weighs the evidence in this many programs.
PROBE_ROWS = 64
JUDGE_PARTS = 16
EVIDENCE_FIELDS = 4

# A mask that differs between queries is surveyed in strips of this many rows.
STRIP_ROWS = 16
# A tile list begins with its counts of full and partial tiles, then the first and last key in use.
LIST_HEADER = 4

# Gradients in float16 are scaled by this many measures of each key head.
RANGE_FIELDS = 3

# A key head has this many statistics, each with room for the largest head's channels.
STATS_FIELDS = 5
STATS_WIDTH = 256

# Sparse attention describes a token in this many numbers, and has a summary for each run of this many.
SKETCH = 16
RUN = 64
# While there are few splits to make, this many programs mark the tokens of each.
MARKING_PARTS = 8
# It spends its budget in tiles of this many keys.
CHOICE_KEYS = 128
# Each stretch of this many rows votes through its mean, and a block of rows has room for so many means.
CENTRE_ROWS = 32
CENTRE_SLOTS = 8
