"""Several ranks: each is steered as it runs, and all are judged together afterwards."""
