# install.py writes the version that it was asked for here.
__version__ = "0.32.0"
