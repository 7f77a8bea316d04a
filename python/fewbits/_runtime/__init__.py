"""What every room needs: checks of arguments, tracing, NVRTC and the disk store."""
