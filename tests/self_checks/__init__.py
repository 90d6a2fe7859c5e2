"""Tests of the sandbox, the stand-in and the check of the layers."""
