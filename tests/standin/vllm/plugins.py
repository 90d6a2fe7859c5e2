def load_general_plugins():
    """There are none."""
