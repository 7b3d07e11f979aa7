"""`hf:NAME`: a model of transformers as a case."""
