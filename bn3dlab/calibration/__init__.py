"""Fits the cost model to a card, or compares it with times that a card has already given."""
