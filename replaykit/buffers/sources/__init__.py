"""Replays that are made of other replays."""
