"""Steering directions: arrays in, a Bank out. No model is loaded here."""
