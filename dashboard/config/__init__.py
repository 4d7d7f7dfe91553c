"""What Django is configured with: the environment, routes, middleware and logging."""
