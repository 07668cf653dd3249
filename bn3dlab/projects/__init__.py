"""Operator projects in the vendor's form, run as they are."""
