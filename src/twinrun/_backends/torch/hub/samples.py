"""What a model from the hub is given: English prose, pictures of shapes, and sung vowels."""

import numpy as np

from twinrun._side import Array

PROSE = """\
The ferry left the harbour a little after six, when the tide was high enough to clear the bar. Most
of the passengers stayed below, where it was warm, but a girl in a red coat stood at the rail and
counted the gulls. "Forty-two," she told her father, who had not asked. He was reading a letter from
the bank for the third time, and wondering whether 1,250 pounds would mend the roof before winter.
Bread needs only flour, water, salt and time. Mix them in the evening, leave the bowl in a cool
place, and by morning the dough will have doubled. Fold it twice, let it rest for an hour, and bake
it at 230 degrees until the crust is dark and the loaf sounds hollow when you knock on it.
Why is the sky blue? Sunlight holds every colour, and the molecules of the air scatter short waves
far more strongly than long ones. At dusk the light travels a longer way, so that the blue is spent
before it reaches us, and what remains is orange or red. A prime number has exactly two divisors.
There is no largest one: multiply any list of primes, add one, and the result has a new factor.
"""
_SIDE, _SECONDS = 256, 2


def picture(generator: np.random.Generator) -> Array:
    """Draw coloured discs on a gradient, with some grain."""
    y, x = np.mgrid[:_SIDE, :_SIDE] / _SIDE
    top, bottom = generator.random((2, 3))
    image = top + y[..., None] * (bottom - top)
    for across, down, size in generator.random((8, 3)):
        image[np.hypot(x - across, y - down) < size / 4] = generator.random(3)
    grainy = image + generator.normal(0, 0.02, image.shape)
    return np.asarray(255 * grainy.clip(0, 1), np.uint8)


def voice(generator: np.random.Generator, rate: int) -> Array:
    """Sound the harmonics of a gliding pitch, in syllables, over faint noise."""
    time = np.arange(_SECONDS * rate) / rate
    phase = 2 * np.pi * np.cumsum(generator.uniform(100, 220) * (1 + 0.2 * np.sin(3 * time))) / rate
    tone = sum(generator.random() / n * np.sin(n * phase) for n in range(1, 16))
    sound: Array = 0.2 * tone * np.sin(9 * time) ** 2 + generator.normal(0, 0.003, time.shape)
    return sound.astype(np.float32)
