"""Every number that a tolerance is made from, with its reason. Sizes are in machine epsilons unless they say not."""

import math

from goldens.numerics.segment_error import SegmentError

# The runs that measure a lane's noise.

JITTER_ULPS = 4
"""How far weights and inputs are moved in fp32 and fp64, and in any lane of a model that acts on ranks."""
DITHER_ULPS = 0.5
"""The same in half precision: just enough to make the weights round differently."""
EXTRA_JITTERS = 5
"""How many more runs a small tensor gets."""
SMALL = 16
"""With fewer elements than this, one run's error can be near zero by luck."""
SUM_ERROR = 0.15
"""The error of n fp32 terms that are added in a row, over the square root of n."""
FEW_TERMS = 64
"""Below this many terms, that error is less than what jitter adds anyway."""
FAST_CONVOLUTION_ERROR = 24
"""The error of Winograd's F(4x4, 3x3), the least accurate common method."""
HALF_SUM_ERROR = 0.4
"""The error of n rows that a CPU sums in half precision, over the square root of n. One thread gave 0.16."""
NUDGED_SHARE = 0.5
"""How much of a nudged loop's error counts. The nudge has the margin in it already, but its flips may cancel."""
SAME_RUN = {8: 1e-9, 4: 1e-3, 2: 0.1}
"""By a dtype's size, how far two runs may be apart, relative to the norm. Atomic sums on a GPU stay well below."""

# A result, end to end.

MARGIN = 4
"""A tolerance is this many times the largest error that was measured."""
FP64_MARGIN = 256
"""fp64 has room for a wide margin, which also covers rewrites that reorder the arithmetic."""
NOISE_MARGIN = 16
"""A further factor for a gradient that is mathematically zero: it is all rounding, which kernels do differently."""
WRONG_SCALE = 0.25
"""Where noise forces a wide tolerance, a tensor that is too large or too small by this share still fails."""

# A segment of a half-precision run.

FLOOR = SegmentError(1.5, 0.75, 12.0)
"""Any segment may err this much. One rounding gives a distance of 0.2."""
KERNEL_FLOOR = SegmentError(0.6, 0.52, 6.0)
"""A kernel that is held to its own accuracy may still round three times, or scale by one rounded constant."""
FP32_FLOOR = SegmentError(0.02, 0.02, 0.2)
"""The same for a result that the kernel keeps in fp32, such as a loss. It need not round to half precision at all."""
ONE_ROUNDING = SegmentError(0.25, 0.0, 0.25)
"""What is recorded for a small tensor that was rounded to half precision, however luckily."""
RECORDED_MARGIN = 2
"""A segment may err this many times as much as it did at recording."""
SMALL_MARGIN = 4
"""A small tensor has too few errors to average, so its tolerances are this much wider."""
MERGED_MARGIN = 2
"""A segment that has absorbed others since recording holds their roundings too, which were never measured."""
DISTURBANCE = 4
"""How far a segment's arguments are moved. It is twenty times a rounding, so it flips whatever a rounding might."""
DISTURBANCES = 2
DISTURBANCES_FOR_INTEGERS = 24
"""Two tied values move apart in only every other disturbance, and a tensor may hold thousands of ties."""
SAME_ARGUMENT = FLOOR.times(2)
"""A lane that chose among values this close to the fp64 run's has only broken near-ties in its own way."""
NOISY_EXCESS = 1.5
"""A segment is called noisy when it errs this many times as much as rounding explains."""
ALL_NOISE = 0.25
"""A segment that errs by this share of its norm cannot be judged. It may hold uninitialised memory or other draws."""

# A kernel in `assert_matches`, which is judged as one segment.

KERNEL_FLOOR_FACTORS = {4: 8, 8: FP64_MARGIN}
"""By a dtype's size. Wide dtypes have no wider accumulator, and their exp() and log() are off by several ulps."""
HALF_KERNEL_MARGIN = math.sqrt(3)
"""Errors add in squares, so a half-precision kernel may round three times as often as its reference."""
TWO_ROUNDINGS = 0.3
"""What a half-precision kernel may add, on average, to each value that it reads."""
WORST_ROUNDING = 0.5
"""The same for a small tensor, in which the worst case may happen throughout."""
MOST_OWN_ROUNDING = 256
"""What another order of operations may lose in fp32 or fp64. One product in TF32 loses 1,700."""
CANCELLATION = 64
"""An fp32 run loses this much only where large terms cancel."""
ZERO = 1e-10
"""A truth that is this share of the run's other values may be zero, but for fp64's own rounding."""
ZERO_NOISE = 4
"""What a kernel may give where the truth is zero, in epsilons of the run's other values."""
LEAST_ZERO_NOISE = 2**-10
"""For a gradient, as a share of the others. A norm over one element multiplies its rounding by 1 / sqrt(epsilon)."""

# A port's segment, in `compare`. The tables go by a dtype's size.

PORT_ROUNDING = {2: TWO_ROUNDINGS, 4: 1, 8: 16}
"""What a port may add to each operation's result. Wide dtypes have exp() and tanh() that are off by an ulp or more."""
PORT_FLOOR_FACTORS = {2: 1, 4: 3, 8: FP64_MARGIN}
"""On the floor of a segment. Wide dtypes have no wider accumulator."""
PORT_NOISE_RUNS = 6
"""The most runs that play a port's rounding. Later ones are for small tensors, and for flips."""
PORT_CLOSE = {2: 4, 4: 100, 8: 1e5}
"""A tensor this close to a value of the fp64 run is paired with it at once. That passes nothing: it is still judged."""

# A decoder that chooses from half-precision scores.

NEAR_TIE_SHARE = 0.25
"""A pick is a near-tie if it falls short of the right one by less than this share of the best one's lead."""
NEAR_TIE_ULPS = 8
"""It is also one if rounding the scores this far would make a tie of it."""
NEAR_TIE_CHANCES = 0.5
"""How much of the probability may move. A near-tie at the edge of top-k or top-p moves a whole token's."""
DECODER_ERROR = 0.25
"""How far a number that the decoder returns may be from the guided run's, relative to its norm."""

# What an error over its tolerance is taken for.

ROUNDING_EXCESS = 4
"""How many tolerances another kernel's rounding may plausibly put a tensor off by."""
FAR_EXCESS = 100
"""No kernel's rounding explains this many tolerances."""
FAR_ERROR = 0.05
"""Nor does it explain this share of the norm. Half precision's tolerances are too wide for a count of them to tell."""
HARMFUL_ERROR = 0.1
"""A tensor that is off by this share of its norm is of no use to the user, whoever is at fault."""
RENAMED_OUTPUT = 0.3
"""A new output that is within this share of the norm of one that is gone is that one. Unrelated ones are 1.4 apart."""
ROUNDED_TABLE_EXCESS = 2
"""An error of this many tolerances at recording might count as far beyond rounding on another machine."""
FP32_FAR_FROM_TRUTH = 1e-3
"""Recording remarks on an fp32 run whose usual error is this share of the norm."""


# An invariant. Each is a share of a tensor's norm.

INVARIANT_ERROR = {8: 1e-10, 4: 1e-4}
"""By a dtype's size, how far a protected part may move. A model that has the property meets it to 1e-13 in fp64."""
DIFFERENCE_STEP = 1e-8
"""How far GradCheck moves weights. fp64 resolves the result's change to 1e-8, and few kinks lie so near."""
SLOPE_ERROR = 2e-6
"""How far a slope may be from the backward pass's, relative to the size of its terms."""
KINKED = 1e-4
"""If the slopes on the two sides differ by this much, a kink lies between, and the measurement says nothing."""
OFF_THE_KINK = 1e-5
"""How far the weights and inputs are jittered, so that an exact tie or zero no longer is one."""
