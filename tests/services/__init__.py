"""A running service: its shapes, its replicas, its failures and what it reports."""
