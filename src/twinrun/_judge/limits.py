"""Every constant that decides a verdict, with its reason. docs/method.md has the method."""

import math

# The largest relative error of one rounding, by type.
UNITS = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
}
FLOAT32 = UNITS["float32"]
FLOAT64 = UNITS["float64"]

# The same mathematics? Two float64 runs of one formula differ by under 1e-7 of float32's noise
# floor, and the faintest known bugs by 0.008 of it.
FORMULA_FLOORS = 1e-3

# A floor counts towards that line only up to this many rounding units of the module's tensors.
# A larger one may come from a flipped ReLU, or from a float64 run that is another function.
PLAUSIBLE_UNITS = 4096

# What float64's own rounding leaves in a tensor that is all cancellation, such as the gradient
# of a bias before a norm, as a share of the module's other tensors.
FLOAT64_NOISE = 1e-13

# A function that is swept over a wide range has results that drown the others in any norm. Beyond
# this size, each element is also judged by itself, as if the tensor's size were one.
WIDE_RANGE = 1e3

# A table or a literal known only to float32's accuracy carries its rounding into float64.
CONSTANT_FLOORS = 4

# A conversion may round a factor that all of a weight shares, and may do so twice. A larger factor
# is wrong if it stands so many standard deviations above what so many draws of rounding give.
FACTOR_UNITS = 2
FACTOR_DEVIATIONS = 8
FACTOR_DRAWS = 8

# A literal with this many significant digits is an irrational number cut short. With fewer it is
# a setting such as 1e-5, and with more it is as good as exact.
CONSTANT_DIGITS = range(7, 12)

# A sound kernel? Most harmless changes stay under 8 floors.
KERNEL_FLOORS = 24

# Where nothing is replaced, errors compound through the layers: harmless changes reach 130 floors.
UNHOOKED_FLOORS = 256

# At the outer tensors of a compiled or exported model, bugs begin at 60 floors. Harmless changes
# go further only through long sums and flips, which have rules of their own.
OPAQUE_FLOORS = 48

# Such a model may keep some float32 when it runs in float64: a folded weight, a cast. That leaves
# about one floor.
OPAQUE_FORMULA_FLOORS = 8

# No floor excuses float32 outputs that are this share apart. The reference then rounds on purpose,
# as by adding and subtracting a large number, and a compiler has simplified that away.
MEANT_ROUNDING = 1e-2

# A compiled Adam takes its bias correction, 1 - 0.999**step, in float32, which costs it up to a
# thousand rounding units of the update.
COMPILED_UPDATE_UNITS = 1024

# With more than this share of its layers left uncompiled, a model was not tested.
UNCOMPILED_SHARE = 0.5

# A part of a model holds a fault if it makes this share of the error: each of many layers may.
PART_SHARE = 1 / 32

# The untouched run also inherits the worst error that the hooked run accepted, times this.
INHERITED_GROWTH = 4

# No floor excuses an error larger than this share of the module's tensors.
LARGEST_EXCUSE = 0.5

# An error that a narrower type explains gets a note from this share of the tensor on.
NOTABLE_LOSS = 0.1

# Rounding to nearest is off by this many units, as a root mean square.
MEAN_ROUNDING = 0.42

# In a narrow type, a module may lose this many times what rounding its inputs, weights and outputs
# does. Healthy modules of 14 architectures reach 2.7, and rotary angles in bfloat16 begin at 10.
NARROW_FLOORS = 8

# A 16-bit engine's tensor may be so many times as far off as rounding the reference's weights and
# its modules' inputs and outputs takes it, as a root mean square.
ENGINE_FLOORS = 3

# Up to the square of that, it may instead be so many times as far off as rounding the result of
# every operator takes the reference.
OPERATOR_FLOORS = 2

# A quantized engine's layers get at least the floor of this rounding unit, quantized or not.
QUANTIZED_UNIT = 2.0**-12

# Its worst token or channel may be so many times as far off as that of a sound quantization.
# One that is lost altogether gets no more than the whole tensor does.
SLICE_FLOORS = 5

# A quantized matrix that is the reference's times a factor this near to 1 has a wrong scale.
# A factor further off may be folded in on purpose, as attention's is.
WRONG_SCALE = 0.25

# Clipping may shrink a quantized weight by this many times the square of its relative error.
CLIPPING_SHRINKS = 2

# A quantized weight's levels are out of order only by more than this share of their group's peak,
# since an engine may dequantize in float16.
ORDER_SLACK = 2 * UNITS["float16"]

# A converter may fold a factor up to this size into a weight, as the root of a table's width.
FOLDED_FACTOR = 256

# Fewer elements than this may resemble a weight by chance.
TELLING_ELEMENTS = 16

# A calibration sees more than one batch, so a grid may span this many times the batch's range.
CALIBRATED_SPAN = 8

# A dump's tensor may be one of the reference's if their elements lie this far apart, as a share of
# their two sizes. Unrelated tensors give 0.7, and the second share is still well under that.
RELATED = 0.4
FAINTLY_RELATED = 0.6

# Its axes are taken in another order only if that leaves under this share of the distance.
TURNED_SHARE = 0.75

# A narrow type's error must show in all but the worst elements: a flipped top-k moves a few.
BULK = 0.9

# So many 16-bit additions in a chain are a running sum, and get a lower line. No healthy module
# that was measured has one.
RUNNING_SUM = 32
RUNNING_SUM_FLOORS = 3

# An update is lost if rounding the weights takes more than this share of it, over the whole model.
LOST_UPDATE = 0.5

# A tensor follows another, as an average does its weight, if their correlation is above this.
RESEMBLANCE = 0.5

# An error is cancellation only if float64 shrinks it as it shrinks rounding, within this factor.
CANCELLATION_SPREAD = 64

# With no float64 run there is no floor, and only an error of this many units convicts.
GROSS_UNITS = 2**14
GROSS_SHARE = 0.25

# Without float64, a floor is how far the reference moves when its tensors are shaken in their last
# bit. Of this many shakes the middle one counts: one may flip a ReLU, or cancel by chance.
SHAKES = 3

# Without float64, only an error of this share may be put down to a refactor that makes up for it
# further on. A fainter one would be lost in the rounding of a longer stretch, bug or not.
REFACTOR_SHARE = 1e-3

# One update rounds an element about this often: decay, two moments, a root, a quotient, a sum.
UPDATE_UNITS = 8

# Weights, buffers and batches that are computed in two ways before any step, such as x / 255 and
# x * (1 / 255), or a table of frequencies.
START_UNITS = 8

# A stored tensor may have been cast by truncating, which is off by up to two rounding units.
STORED_UNITS = 2

# A converter to float16 may raise what would underflow to 1e-7: this many of its least steps.
CLAMPED_TINY = 2

# A node's attribute is read to seven digits.
PRINTED_TOLERANCE = 1e-6

# A number that keeps a root, a logarithm or a divisor from zero is an eps up to this size. A larger
# one is part of a formula, as the 1 in 1 / (1 + exp(-x)).
LARGEST_EPS = 0.1

# Two graphs' constants act on one tensor if its sizes agree to this share. bfloat16 moves the size
# of a variance by about 1e-2, and a sum in place of a mean at least doubles it.
SAME_SIZE = 0.05

# Two factors on one tensor that are nearer than this share are one factor, and wrong. Healthy
# rewrites move, split and merge factors, which changes them by far more.
NEAR_FACTOR = 0.02

# A GELU that is written out is known by coefficients this near to its form's. bfloat16 rounds each
# by up to 4e-3, and one is a product of two.
SAME_GATE = 1e-2

# Optimizer settings that agree this closely are one number, computed in two ways.
SETTING_TOLERANCE = 2 * FLOAT32

# Two frameworks' learning rates are the same if they agree to this share of their peak.
SAME_RATE = 1e-5

# They are compared over so many steps.
SCHEDULE_STEPS = 100_000

# PyTorch adds this to the norm that it clips by, and other frameworks nothing.
CLIPPING_EPS = 1e-6

# Clipping is tried on gradients with elements of this size. What the optimizers get must
# agree to the share after it, which leaves room for gradients in bfloat16.
SPIKE = 4096
SAME_CLIPPING = 2e-2
# Where both sides' gradients agree to the first share, as in float32, the second one holds.
EXACT_GRADIENTS, EXACT_CLIPPING = 1e-5, 1e-3

# The share of indices that rounding may flip, in rounding units, and at most.
FLIP_UNITS = 256
FLIP_SHARE = 0.25

# A flip goes away when the weights move by this share (or by NUDGE_UNITS, if that is more), and
# a bug stays. Each try has a chance of at most 1 in 4 to meet a new flip in the same tensor.
NUDGE = 1e-4
NUDGE_UNITS = 4
NUDGES = 4

# An error has gone away once it has shrunk to this share.
FLIP_SHRINKS_TO = 0.5

# A finding stands if the reference differs from itself by less than this share of the error.
UNSTEADY_SHARE = 0.1

# Values below -MASK_VALUE that are MASK_GAP times all the others are a mask (-1e4, -1e9). They
# would swamp a norm, so they are scaled down to the size of the rest.
MASK_VALUE = 5e3
MASK_GAP = 16

# Two tensors with no name in common are taken for one if they agree to this many rounding units.
SAME_TENSOR_UNITS = 64

# Two graphs that run freely hold the same tensor under one name if it agrees to this share of its
# size. A pass that gives a name another meaning, as by moving a factor, is off by far more.
SAME_MEANING = 1e-2

# Rows of a split batch are taken for the same rows if they agree to this share of their size.
SAME_ROWS = 2e-2

# Rows that agree to this share are the right ones, and no nearer are looked for.
SURE_ROWS = 1e-5

# A rank's activation is taken for a block of the reference's if they agree to this share. Another
# block is off by about 1.4 of its size.
SAME_SHARD = 0.25

# A rank has a part in a fault if its error is this share of the worst rank's.
RANK_SHARE = 0.1

# Winograd and FFT convolutions add over a tile of up to 16 x 16 for each input channel, however
# small the kernel. NNPACK's is 35 floors from a direct 3 x 3 convolution.
CONVOLUTION_TILE = 256

# cuDNN's kernels for narrow recurrent layers are 34 to 75 floors from the CPU's, however short
# their sums. They get the room of a sum this long, which is 256 floors.
CUDNN_RNN_TERMS = 1024

# A script's tape misses what a kernel does behind PyTorch's back. Its float64 run is then stale,
# which shows as a floor of more than this share of the module's tensors, or of an update's change.
STALE_SHARE = 0.25

# A resumed script that matches no step exactly is lined up with a later step than the first only
# if that is nearer by this factor. Other starting weights are about as far from every step.
NEARER = 2

# A script that runs freely up to a trace's first step may arrive this far from it by drift, in its
# typical tensor. Beyond that, agreeing steps say too little about the run.
DRIFT = 1e-2

# Two runs that train freely part sharply where their norms are this share apart, and this many
# times as far as in any earlier step. Rounding grows by a few times a step.
SHARP_SHARE = 1e-3
SHARP_GROWTH = 100

# A loss spikes if it lies this many standard deviations, and this share, above its recent mean.
SPIKE_DEVIATIONS = 8
SPIKE_SHARE = 0.05
SPIKE_STEPS = range(10, 50)  # the fewest and the most that count as recent

# Finite differences take steps of these shares of each element, in this order, until one decides.
# The fine ones need float64. In a large network only the finest cross no ReLU.
FINE_STEPS = (2.0**-20, 2.0**-27, 2.0**-34, 2.0**-14)
COARSE_STEPS = (2.0**-8, 2.0**-11, 2.0**-6)

# A slope is wrong if it is off by this many times its measured noise, at two points. That noise is
# about twice the standard deviation.
SLOPE_NOISES = 4

# A backward formula may hold constants that are right only to float32's accuracy.
SLOPE_UNITS = 16

# What is left of a slope that cancels to zero, in rounding units of the values.
SLOPE_DUST_UNITS = 4

# A larger value is a mask, and says nothing of how large the others are.
LARGEST_VALUE = 1e30

# A step size that would show an error of the first share ends the search. If none would show the
# second, the gradient is not vouched for.
SHARP_SLOPE = 1e-5
BLUNT_SLOPE = 5e-4

# A gradient that is wrong only at the very point is a fault if the function has a derivative there:
# its slopes are steady, and add up as directions do, to this share of the error.
SMOOTH_SHARE = 1e-4

# An element whose slope is under this share of the largest one's is faint, and is moved again with
# the larger ones held still. So many rounds reach down to float64's own rounding.
FAINT_SHARE = 1e-3
FAINT_ROUNDS = 4

# How far a point moves to leave a kink, as a share of each element: past the fine steps, and past
# the coarse ones.
OFF_KINK = (2.0**-10, 2.0**-5)

# An output lies near a kink if it is this many times rougher than nine in ten of the others.
ROUGH_FACTOR = 8

# A kernel may be this far from its own float64 run, as a share of the tensor, with no question
# asked. Beyond it, the rounding of its operators or the shaking of its inputs must explain it.
ACCURATE_SHARE = PLAUSIBLE_UNITS * FLOAT32

# Two float64 runs that train freely for a few steps agree to this share. Adam lifts the noise in a
# gradient that should be zero from 1e-16 to about 1e-10.
GOLDEN_SHARE = 1e-8


def long_sum_floors(terms: int) -> float:
    """The floors that adding so many terms one by one in float32 can explain.

    Independent roundings grow as the root of their number. Equal terms, such as the zeros after a
    ReLU, round the same way each time: that gives the factor, and the linear bound on short sums.
    """
    return min(terms / 4, 8 * math.sqrt(terms))
