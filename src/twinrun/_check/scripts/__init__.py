"""Run a command with twinrun inside it: `launch` is outside, and `inside` in the script."""
