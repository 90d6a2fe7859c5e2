"""What the stand-in vLLM and the stand-in Ray share."""
