"""Argument checks, tracing, NVRTC and the disk store, which all the other packages use."""
