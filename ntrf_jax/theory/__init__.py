"""The lemmas and comparison classes of the paper, as measurements."""
