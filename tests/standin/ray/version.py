# install.py writes the installed version here.
__version__ = "2.61.0"
