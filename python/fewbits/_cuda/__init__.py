"""From a kernel's source to a loaded kernel: NVRTC, and the disk store in front of it."""
