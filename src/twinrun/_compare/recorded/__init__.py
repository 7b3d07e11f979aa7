"""Scripts: record their steps, hold another script to the record, or compare two records."""
