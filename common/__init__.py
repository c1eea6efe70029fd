"""Types and services that every other folder shares."""
