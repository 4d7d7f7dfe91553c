"""What is true: the models, and the rules that use no network."""
