"""From result files to an answer."""
