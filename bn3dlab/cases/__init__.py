"""Reads users' tables of cases."""
