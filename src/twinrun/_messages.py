"""Reasons and notes: a stable code for programs, with a text for people.

A code is part of the JSON report, so it keeps its meaning once released. docs/codes.md lists them.
"""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Message:
    """A text with its code. A reason's second line gives the next step."""

    code: str
    text: str

    def __str__(self) -> str:
        return self.text

    def reworded(self, text: str) -> "Message":
        return Message(self.code, text)

    def naming(self, names: str) -> "Message":
        """Fill in a template, whose text has {} where the names go."""
        return self.reworded(names.join(self.text.rsplit("{}", 1)))

    @property
    def first_line(self) -> "Message":
        return self.reworded(self.text.partition("\n")[0])


class _Code(str, Enum):
    def __call__(self, text: str) -> Message:
        """Make a message with this code."""
        return Message(self.value, text)


class Reason(_Code):
    """Why a verdict is inconclusive. Beside a finding, a reason becomes a note."""

    CANNOT_RUN = "cannot-run"
    NO_EFFECT = "no-effect"
    BATCH_NOT_SPLITTABLE = "batch-not-splittable"
    NO_ROOM = "no-room"
    SANDBOX = "sandbox"
    REFERENCE_FAILS = "reference-fails"
    REFERENCE_NOT_FINITE = "reference-not-finite"
    REFERENCE_NOT_REPEATABLE = "reference-not-repeatable"
    REFERENCE_RANKS_DIFFER = "reference-ranks-differ"
    NOTHING_COMPARED = "nothing-compared"
    NOT_COMPARED = "not-compared"
    SCRIPT_ENDED_EARLY = "script-ended-early"
    SCRIPT_FAILS_AT_END = "script-fails-at-end"
    OTHER_MODEL = "other-model"
    OTHER_START = "other-start"
    OTHER_BATCH_LAYOUT = "other-batch-layout"
    OTHER_BATCH_SPLIT = "other-batch-split"
    CONVERTED_WEIGHTS = "converted-weights"
    UNPAIRED_WEIGHTS = "unpaired-weights"
    QUANTIZED = "quantized"
    GRADIENTS_OVERFLOW = "gradients-overflow"
    RANDOM_NUMBERS_NOT_SHARED = "random-numbers-not-shared"
    COMPILED_CODE = "compiled-code"
    HOOKS_CHANGE_RESULT = "hooks-change-result"
    IGNORED_ERROR_SPREADS = "ignored-error-spreads"
    FLOAT64_FAILS = "float64-fails"
    NO_NOISE_FLOOR = "no-noise-floor"
    NO_STEADY_SLOPE = "no-steady-slope"


class Note(_Code):
    """What is worth knowing about a comparison, and is no fault."""

    # Accuracy
    ACCURACY_LOST = "accuracy-lost"
    UPDATE_PARTLY_LOST = "update-partly-lost"
    NARROW_TYPE = "narrow-type"
    NO_FLOAT64 = "no-float64"
    ROUNDED_START = "rounded-start"
    LOG_PROBABILITIES = "log-probabilities"
    QUANTIZATION_LOSS = "quantization-loss"
    BITS_ONLY = "bits-only"
    # Differences that are no findings
    IGNORED = "ignored"
    UNUSED_IGNORE = "unused-ignore"
    BY_DESIGN = "by-design"
    REFACTORED = "refactored"
    RANDOM_ORDER = "random-order"
    SCHEDULERS_DIFFER = "schedulers-differ"
    ENVIRONMENT = "environment"
    METADATA_DIFFERS = "metadata-differs"
    # Pairing
    UNMATCHED = "unmatched"
    PAIRED_BY_GUESS = "paired-by-guess"
    OUTPUTS_REORDERED = "outputs-reordered"
    SIDES_SWAPPED = "sides-swapped"
    ABOUT_REFERENCE = "about-reference"
    WEIGHTS_COPIED = "weights-copied"
    WEIGHTS_NOT_COPIED = "weights-not-copied"
    # What was run
    BY_TOKEN = "by-token"
    JUDGED_WHOLE = "judged-whole"
    FORWARD_ONLY = "forward-only"
    LEFT_OUT = "left-out"
    RUN_CHANGED = "run-changed"
    RANDOM_VALUES = "random-values"
    OTHER_SIZES = "other-sizes"
    UNCOMPILED = "uncompiled"
    CHECKPOINT = "checkpoint"
    CASE_ADVICE = "case-advice"
    # Scripts and ranks
    START_STEP = "start-step"
    MORE_STEPS = "more-steps"
    SCRIPT_STOPPED = "script-stopped"
    WRITES_REDIRECTED = "writes-redirected"
    RANK_COPIES_DIFFER = "rank-copies-differ"
    RANKS_SHARE_SEED = "ranks-share-seed"
    ROWS_REPEATED = "rows-repeated"
    # Files
    GRAPH_FILE = "graph-file"
    REPRODUCER = "reproducer"
    UNKNOWN = "unknown"  # of a report that was written without codes
