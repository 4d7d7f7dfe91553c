"""Each loop is a function that claims one piece of due work and takes it a step further."""
