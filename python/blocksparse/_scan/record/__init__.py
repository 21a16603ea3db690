"""Watching a step run: its operators, their backward, and anything that would make a replay differ from it."""
