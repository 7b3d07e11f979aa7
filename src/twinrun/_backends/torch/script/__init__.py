"""An unchanged PyTorch script, watched from inside its own process."""
