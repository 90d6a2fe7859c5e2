"""Tests that run in the emulated guest, where Slurm uses cgroups as real sites have it do."""
