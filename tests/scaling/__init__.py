"""Services of several jobs, and named ones."""
