"""The Python half of the descriptors. `exported` lists the public names."""
