"""What is true: the models, and the rules that use no network."""

from backfills import old_names as old_names
