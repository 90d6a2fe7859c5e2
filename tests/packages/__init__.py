"""The DEB and the RPM: their contents, and their installation."""
