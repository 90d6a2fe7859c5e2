"""Tests of the sandbox and the stand-in, on which all the other tests rest."""
