"""The differential test: a script that works alone works with our options. See docs/faults.md."""
