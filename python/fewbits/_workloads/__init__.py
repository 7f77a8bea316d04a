"""The products that `fewbits profile` times and `fewbits cache warm` compiles for."""
