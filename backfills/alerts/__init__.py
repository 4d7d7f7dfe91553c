"""Decides who is told what, and when. `scheduler.loops.notify` does the sending."""
