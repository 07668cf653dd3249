"""Holds the cost model to a card: to small programs that are run on it, or to times that it has already given."""
