"""Tests that run real vLLM and real Ray in place of the stand-in."""
