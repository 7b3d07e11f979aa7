"""Reports and traces are passed on, so tokens, keys and passwords are masked in them."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_SECRET = re.compile(r"(secret|password|passwd|passphrase|credentials?|apikey|authorization)$")
_JOINED = re.compile(r"(\w+)(token)|(\w*(?:access|secret|private|auth|wandb|openai))(key)")
_SHORT_FOR_SECRET = {"pass", "pwd", "pat", "auth"}
# `key` and `token` are everyday words in this field, so the word before them decides.
_PLAIN_KEYS = {"sort", "cache", "text", "label", "target", "input", "output", "image", "data"}
_PLAIN_KEYS |= {"metric", "monitor", "loss", "state", "dict", "model", "prompt", "group", "query"}
_PLAIN_TOKENS = {"pad", "bos", "eos", "unk", "sep", "cls", "mask", "start", "end", "stop", "image"}
_PLAIN_TOKENS |= {"special", "per", "next", "first", "last", "max", "class", "placeholder", "new"}
_SHORTEST = 6  # a shorter value is masked beside its name, and is too common to be sought elsewhere

_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"',;&(){}]+)"""
_NAME = r"(?<![\w.-])(?P<name>-{0,2}[A-Za-z_][\w.-]{0,80})"
_OVERRIDE = r"(?P<name>[A-Z][A-Z0-9]{0,40}[._][A-Z0-9_.]{1,80})"  # as yacs takes them: KEY VALUE
_NAMED = (
    re.compile(rf"""(?=({_NAME}(?:=|["']\]? ?[:=] ?| = (?=["'])){_VALUE}))"""),
    re.compile(rf"(?=((?<![\w.-]){_OVERRIDE} +(?=\S*\d|\S{{16}})(?!-){_VALUE}))"),
    re.compile(rf"(?=((?<![\w-])(?P<name>--?[A-Za-z][\w.-]{{0,80}}) +(?!-){_VALUE}))"),
)
_TAKES_A_VALUE = re.compile(r"-[^=]*|[A-Z][A-Z0-9_.]*|\w+(\.\w+)+")
_EVIDENT = (
    re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<value>\S{1,200})@"),
    re.compile(r"(?:hooks\.slack\.com/\w+|/api/webhooks|/webhookb2)/(?P<value>[\w/@.-]+)"),
    re.compile(r"://(?P<value>[^\s/:@]{20,})@"),
    re.compile(r"(?i)[?&](?:sig|signature|x-amz-signature|key)=(?P<value>[^\s&\"']+)"),
    re.compile(r"(?i)\bbearer +(?P<value>[\w.~+/=-]{8,})"),
    re.compile(r"(?i)\bauthorization: *\w+ +(?P<value>[\w.~+/=-]+)"),
    re.compile(r"(?i)\b[\w-]{0,40}(?:api-key|-token): *(?P<value>[\w.~+/=-]{8,})"),
    re.compile(
        r"\b(?P<value>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:sk|glpat|xox[abp])-[\w-]{20,}"
        r"|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16})"
    ),
)


def is_secret_name(name: str) -> bool:
    """Whether an option, variable or attribute of this name holds a secret."""
    *_, before, last = ["", "", *map(str.lower, _WORDS.findall(name))]
    if joined := _JOINED.fullmatch(last):
        before, last = joined[1] or joined[3], joined[2] or joined[4]
    if last in ("key", "token"):
        is_bare = not before and last == "key" and not name.startswith("-")  # as in attention
        return not is_bare and before not in (_PLAIN_KEYS if last == "key" else _PLAIN_TOKENS)
    return bool(_SECRET.search(last)) or (last in _SHORT_FOR_SECRET and name not in ("PWD", "pass"))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    named = (found for pattern in _NAMED for found in pattern.finditer(text))
    yield from (found.span("value") for found in named if is_secret_name(found["name"]))
    yield from (found.span("value") for pattern in _EVIDENT for found in pattern.finditer(text))


def _in_words(words: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Find each secret of a command, with the number of the word that holds it."""
    before = ""
    for number, word in enumerate(words):
        name, equals, value = word.partition("=")
        if _TAKES_A_VALUE.fullmatch(before) and is_secret_name(before):
            yield from [] if word.startswith("--") else [(number, word)]
        elif equals and re.fullmatch(r"[\w.+~-]+", name) and is_secret_name(name):
            yield number, value
        else:
            yield from ((number, word[start:end].strip("'\"")) for start, end in _spans(word))
        before = word


@lru_cache(1)
def _known(command: tuple[str, ...], variables: tuple[tuple[str, str], ...]) -> list[str]:
    found = {
        value for words in (command, map("=".join, variables)) for _, value in _in_words(words)
    }
    return [value for value in found if len(value) >= _SHORTEST and not os.path.exists(value)]


def masked(text: str) -> str:
    """The text without what looks like a secret, or is one of this process's."""
    spans = [*_spans(text)]
    for value in _known(tuple(sys.argv), tuple(os.environ.items())):
        spans += [found.span() for found in re.finditer(re.escape(value), text)]
    kept, at = [], 0
    for start, end in sorted(spans):
        kept += [text[at:start], MASK] if start >= at else []
        at = max(at, end)
    return "".join([*kept, text[at:]])


def masked_words(words: Iterable[str]) -> list[str]:
    """A command without its secrets."""
    words = [*words]
    for number, value in [*_in_words(words)]:
        words[number] = words[number].replace(value, MASK) if value else words[number]
    return words
