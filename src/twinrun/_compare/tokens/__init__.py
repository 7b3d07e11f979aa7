"""The same tokens in two layouts: padded, packed, or decoded from a cache."""
