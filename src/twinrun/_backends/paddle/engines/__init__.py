"""Ways to run a Paddle model as a program, which cannot be hooked."""
