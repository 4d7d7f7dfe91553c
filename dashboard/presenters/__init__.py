"""Turns stored facts into the shapes that pages draw."""
