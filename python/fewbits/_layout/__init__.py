"""The Python half of the descriptors. fewbits._descriptors lists the public names."""
