"""What every reproducer's script has in common."""

from twinrun._graph import MISMATCH

CHECK = f'''
def check(results):
    """Each result is a name, the candidate's array and the reference's."""
    wrong = False
    for name, got, expected in results:
        got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
        plain = np.abs(expected) < 1e30  # no NaN, infinity or mask
        if got.shape != expected.shape or (plain != (np.abs(got) < 1e30)).any():
            error = np.inf
        else:
            size = np.abs(expected[plain]).max(initial=1e-30)
            error = np.abs(got[plain] - expected[plain]).max(initial=0) / size
        wrong |= error > LIMIT
        print(f"{{name}}: off by {{error:.1e}} of its size", "{MISMATCH}" * int(error > LIMIT))
    raise SystemExit(int(wrong))
'''


def comment(text: str) -> str:
    """Names come from users' models, and must stay text."""
    lines = (ascii(line)[1:-1] if not line.isprintable() else line for line in text.splitlines())
    # Python reads an encoding from a comment in the first two lines.
    return "\n".join(["# A reproducer.", "#", *(f"# {line}" for line in lines)])
