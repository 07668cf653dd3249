"""Keeps studies in Optuna's storage."""
