"""Watch a Paddle script that twinrun does not own."""
