"""The baselines that speed.py times."""
