"""Which numbers and texts only say when, where or by what a checkpoint was written.

Whatever matches here can never be a finding, so each pattern is as narrow as its use allows.
"""

import re

# Logs, clocks and lists of earlier checkpoints, with all that they hold.
RECORDS = frozenset({"log_history", "best_k_models", "time_elapsed"})

_OF_THE_PROCESS = re.compile(
    r"""
      (train_|eval_|test_|predict_|total_)?runtime | elapsed(_time|_seconds)?
    | (wall|train|training|epoch|model_preparation)_time
    | .*(samples|steps|train_tokens)_per_second
    | pid | thread_id | shared_object_id | original_object_hash | is_hf_initialized
    """,
    re.VERBOSE,
)
_OF_THE_RUN = re.compile(
    r"""
      (.*_)?(out|output|log|logs|logging|save|work|cache|checkpoint|ckpt|run|root|results?)
        _?(dir|path|folder)
    | dirpath | (kth_)?(best|last)_model_(path|checkpoint) | resume_from_checkpoint
    | name_or_path | commit_hash | run_(name|id) | hub_model_id | hostname
    | (hub|hf|auth|access|api|push_to_hub)_(token|key)
    """,
    re.VERBOSE,
)
_CARD = re.compile(r"notes?|comment|description|author|license|created_by|run")
_CLOCK = re.compile(
    r"""
      (created|saved|updated|started|finished|modified|exported)(_at|_on)? | date(_saved)?
    | ((creation|created|save|saved|start|end|finish|export|unix)_)?(time|timestamp|datetime)
    """,
    re.VERBOSE,
)
_YEAR_2001 = 1e9  # in seconds; a smaller number may be the time of a simulation
_DAY_OR_HOUR = re.compile(r"\d\d:\d\d|20\d\d[-_/.]?\d\d[-_/.]?\d\d")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T @_]\d\d[:-]\d\d[\d:.+Z-]*")
_RELEASE = re.compile(r"v?\d+\.\d+\.\d+.*")


def is_label(name: str, value: object, is_setting: bool) -> bool:
    """Whether a plain value of this name may differ between two saves of one state."""
    key = re.split(r"[./]", name.lower())[-1].strip("_@")
    if isinstance(value, int | float):
        is_clock = value > _YEAR_2001 and _CLOCK.fullmatch(key)
        return bool(is_clock or _OF_THE_PROCESS.fullmatch(key))
    return isinstance(value, str) and bool(
        _TIMESTAMP.fullmatch(value)
        or _OF_THE_RUN.fullmatch(key)
        or (_CLOCK.fullmatch(key) and _DAY_OR_HOUR.search(value))
        or (key.endswith("version") and _RELEASE.fullmatch(value))
        or (is_setting and _CARD.fullmatch(key))
    )
