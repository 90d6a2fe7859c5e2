"""vLLM depends on cloudpickle. This one cannot send a script's own classes."""

from pickle import dumps as dumps
